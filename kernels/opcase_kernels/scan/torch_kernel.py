import torch
from torch import Tensor

from opcase_kernels.common import torch_kernel


@torch_kernel("cumsum")
def cumsum(x: Tensor, *, dim: int, exclusive: bool, reverse: bool) -> Tensor:
    wide = _working(x)
    y = torch.cumsum(wide.flip(dim) if reverse else wide, dim, dtype=wide.dtype).to(x.dtype)
    if exclusive and y.numel():
        y = y.roll(1, dim)
        y.select(dim, 0).zero_()
    return y.flip(dim) if reverse else y


@torch_kernel("logcumsumexp")
def logcumsumexp(x: Tensor, *, dim: int) -> Tensor:
    return torch.logcumsumexp(_working(x), dim).to(x.dtype)


def _working(x: Tensor) -> Tensor:
    """On a GPU, PyTorch would keep the running total of a 16-bit scan in 16 bits."""
    return x.float() if x.is_floating_point() and x.itemsize == 2 else x
