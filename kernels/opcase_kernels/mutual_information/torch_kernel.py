"""PyTorch has no such function, so these kernels step through the lattice in waves."""

import torch
from torch import Tensor

from opcase_kernels.common import torch_kernel
from opcase_kernels.mutual_information import torch_waves
from opcase_kernels.mutual_information.guards import checked_boxes


@torch_kernel("mutual_information_forward")
def forward(
    px: Tensor, py: Tensor, opt_boundary: Tensor | None, p: Tensor
) -> tuple[Tensor, Tensor]:
    return torch_waves.forward(px, py, _rows(px, py, opt_boundary), p)


@torch_kernel("mutual_information_backward")
def backward(
    px: Tensor,
    py: Tensor,
    opt_boundary: Tensor | None,
    p: Tensor,
    ans_grad: Tensor,
    *,
    overwrite_ans_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = _rows(px, py, opt_boundary)
    arrived, px_grad, py_grad = torch_waves.backward(px, py, rows, p, ans_grad)
    return arrived if overwrite_ans_grad else ans_grad, px_grad, py_grad


def _rows(px: Tensor, py: Tensor, boundary: Tensor | None) -> Tensor:
    (B, S, _), T = px.shape, py.shape[2]
    boxes = checked_boxes(None if boundary is None else boundary.tolist(), B, S, T)
    return torch.tensor(boxes, dtype=torch.int64, device=px.device).reshape(B, 4)
