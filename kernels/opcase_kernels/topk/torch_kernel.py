import torch
from torch import Tensor

from opcase_kernels.common import torch_kernel


@torch_kernel("topk")
def topk(x: Tensor, *, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    values, indices = torch.topk(x, k, dim, largest, sorted)
    return values, indices
