import torch
from torch import Tensor

from opcase_kernels.common import torch_kernel


@torch_kernel("cumsum")
def cumsum(x: Tensor, *, dim: int, exclusive: bool, reverse: bool) -> Tensor:
    y = torch.cumsum(x.flip(dim) if reverse else x, dim, dtype=x.dtype)
    if exclusive and y.numel():
        y = y.roll(1, dim)
        y.select(dim, 0).zero_()
    return y.flip(dim) if reverse else y


@torch_kernel("logcumsumexp")
def logcumsumexp(x: Tensor, *, dim: int) -> Tensor:
    return torch.logcumsumexp(x, dim)
