"""A fused optimiser step rounds the momentum to the parameter's dtype before it stores it. With
bfloat16 parameters, the float32 state keeps only bfloat16 precision.
"""

import torch

ADDRESS = "https://github.com/databricks/flashoptim/issues/2"


def reference(param, grad, momentum, lr, beta):
    """The new parameter and the new momentum."""
    if not param.shape == grad.shape == momentum.shape:
        raise ValueError("param, grad and momentum have one shape")
    if not lr >= 0 or not 0 <= beta < 1:
        raise ValueError("lr is not negative and beta is in [0, 1)")
    momentum = beta * momentum + grad.to(momentum.dtype)
    return (param - lr * momentum).to(param.dtype), momentum


def _step(param, grad, momentum, lr, beta, store_as):
    state = momentum.float() * beta + grad.float()
    return (param.float() - state * lr).to(param.dtype), state.to(store_as).to(momentum.dtype)


def wrong(param, grad, momentum, lr, beta):
    return _step(param, grad, momentum, lr, beta, store_as=param.dtype)


def right(param, grad, momentum, lr, beta):
    return _step(param, grad, momentum, lr, beta, store_as=momentum.dtype)


def example():
    rng = torch.Generator().manual_seed(0)
    param, grad, momentum = (torch.randn(16, 32, generator=rng) for _ in range(3))
    return param, grad, momentum, 0.01, 0.9


def trigger():
    param, grad, *rest = example()
    return param.bfloat16(), grad.bfloat16(), *rest
