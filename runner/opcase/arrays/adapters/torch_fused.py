"""Fused ops, spelt out in the steps that a kernel may take. All tensors are float64 here."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table


def _softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(axis, keepdim=True)).exp()
    return weights / weights.sum(axis, keepdim=True)


def _log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(axis, keepdim=True)
    return shifted - shifted.exp().sum(axis, keepdim=True).log()


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, [*range(-len(shape), 0)], correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = (x - mean) * scale if weight is None else (x - mean) * scale * weight
    return y if bias is None else y + bias, mean, scale


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    """PyTorch takes these steps on a CPU, and one op for them all on a GPU."""
    y = x * (x.pow(2).mean([*range(-len(shape), 0)], keepdim=True) + eps).rsqrt()
    return y if weight is None else y * weight


# PyTorch's own forms of these import SymPy, which takes as long as twenty checks.
_COMMON: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._softmax.default: _softmax,
    torch.ops.aten._log_softmax.default: _log_softmax,
    torch.ops.aten.native_layer_norm.default: _layer_norm,
}


@cache
def in_steps(op: Any) -> Callable[..., Any] | None:
    """PyTorch's come without their wrappers, which promote types and import the compiler."""
    found = _COMMON.get(op) or decomposition_table.get(op)
    return found and inspect.unwrap(found)
