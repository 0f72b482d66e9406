"""The grouped product from PyTorch's grouped_mm, which needs rows of a multiple of 16 bytes."""

import torch
from torch import Tensor
from torch.nn import functional

import opcase
from opcase_kernels.common import torch_kernel

if not hasattr(functional, "grouped_mm"):
    raise opcase.NotSupported("this PyTorch has no grouped_mm")


@torch_kernel("grouped_matmul", where="K % 8 == 0 and N % 8 == 0", alignment=16)
def grouped_matmul(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if w.shape[1] % 8 or w.shape[2] % 8:
        raise opcase.NotSupported("K and N must be multiples of 8")
    if (offsets.diff() < 0).any() or offsets[0] < 0 or offsets[-1] > len(x):
        raise opcase.BadParam(f"offsets must be in [0, {len(x)}], and never fall")
    if not x.numel() or not w.numel():
        return x.new_zeros(len(x), w.shape[2])
    ends = offsets.to(torch.int32).contiguous()
    return functional.grouped_mm(x.contiguous(), w.contiguous(), offs=ends)
