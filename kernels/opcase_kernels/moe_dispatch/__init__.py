"""Sending samples to the experts of a mixture, and the gradients of that."""

import opcase

opcase.family(
    __name__, ["moe_dispatch_forward", "moe_dispatch_backward_data", "moe_dispatch_backward_gate"]
)
