"""The elementwise ops in PyTorch."""

import torch
from torch import Tensor

import opcase
from opcase_kernels.common import present, torch_kernel, torch_working

_LOGARITHMS = {"MLUOP_LOG_E": torch.log, "MLUOP_LOG_2": torch.log2, "MLUOP_LOG_10": torch.log10}


@torch_kernel("abs")
def absolute(x: Tensor) -> Tensor:
    return torch.abs(x)


@torch_kernel("div")
def div(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y)


@torch_kernel("log")
def log(x: Tensor, *, log_base: str) -> Tensor:
    return _LOGARITHMS[log_base](x)


@torch_kernel("sqrt")
def sqrt(x: Tensor) -> Tensor:
    return torch.sqrt(x)


@torch_kernel("sqrt_backward")
def sqrt_backward(y: Tensor, dy: Tensor) -> Tensor:
    # Doubling y could overflow a 16-bit type.
    return (0.5 * torch_working(dy) / torch_working(y)).to(y.dtype)


@torch_kernel("lgamma")
def lgamma(x: Tensor, *, inplace: bool) -> Tensor:
    return x.lgamma_() if inplace else x.lgamma()


@torch_kernel("logspace")
def logspace(*, start: float, end: float, steps: int, base: float, spec: opcase.Spec) -> Tensor:
    y = present(spec, "y")
    # In a narrower dtype, torch.logspace may round `start` and `end`, or raise on overflow.
    powers = torch.zeros(y.size, dtype=getattr(torch, y.dtype))
    powers[:steps] = torch.logspace(start, end, steps, base, dtype=torch.float64)
    return powers
