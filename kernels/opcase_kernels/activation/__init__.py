"""Activation functions, with their gradients."""

import opcase

opcase.family(__name__, ["gelu", "silu", "swiglu"])
opcase.family(__name__, ["gelu_backward", "silu_backward"], backends=["torch"])
opcase.family(__name__, ["swiglu_backward"], backends=[])
