"""Dropout from PyTorch's own."""

import torch
from torch import Tensor
from torch.nn import functional

from opcase_kernels.common import torch_kernel


@torch_kernel("dropout")
def dropout(x: Tensor, *, p: float, seed: int) -> Tensor:
    torch.manual_seed(seed)
    return functional.dropout(x, p) if p else x.clone()
