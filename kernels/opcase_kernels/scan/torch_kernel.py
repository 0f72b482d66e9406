"""The scans in PyTorch, which on a GPU would keep a 16-bit scan's running total in 16 bits."""

import torch
from torch import Tensor

from opcase_kernels.common import torch_kernel, torch_working


@torch_kernel("cumsum")
def cumsum(x: Tensor, *, dim: int, exclusive: bool, reverse: bool) -> Tensor:
    wide = torch_working(x)
    y = torch.cumsum(wide.flip(dim) if reverse else wide, dim, dtype=wide.dtype).to(x.dtype)
    if exclusive and y.numel():
        y = y.roll(1, dim)
        y.select(dim, 0).zero_()
    return y.flip(dim) if reverse else y


@torch_kernel("logcumsumexp")
def logcumsumexp(x: Tensor, *, dim: int) -> Tensor:
    return torch.logcumsumexp(torch_working(x), dim).to(x.dtype)
