"""Layer and RMS normalisation from PyTorch's own functions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from opcase_kernels.common import torch_kernel, torch_working


@torch_kernel("layer_norm")
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


@torch_kernel("rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, *, eps: float) -> Tensor:
    return functional.rms_norm(x, [x.shape[-1]], weight, eps)


def _gradients(
    forward: Callable[..., Tensor], inputs: tuple[Tensor | None, ...], dy: Tensor, eps: float
) -> tuple[Tensor | None, ...]:
    # On a CPU, PyTorch would keep the statistics and the sums over rows in 16 bits.
    leaves = [None if x is None else torch_working(x.detach()).requires_grad_() for x in inputs]
    with torch.enable_grad():
        y = forward(*leaves, eps=eps)
    given = [x for x in leaves if x is not None]
    found = iter(torch.autograd.grad(y, given, torch_working(dy)))
    return tuple(None if x is None else next(found).to(dy.dtype) for x in leaves)


@torch_kernel("layer_norm_backward")
def layer_norm_backward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dy: Tensor, *, eps: float
) -> tuple[Tensor | None, ...]:
    return _gradients(layer_norm, (x, weight, bias), dy, eps)


@torch_kernel("rms_norm_backward")
def rms_norm_backward(
    x: Tensor, weight: Tensor | None, dy: Tensor, *, eps: float
) -> tuple[Tensor | None, ...]:
    return _gradients(rms_norm, (x, weight), dy, eps)
