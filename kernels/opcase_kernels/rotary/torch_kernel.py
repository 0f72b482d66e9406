"""The rotary embedding in PyTorch, as models write it: x * cos + quarter_turn(x) * sin."""

import torch
from torch import Tensor

import opcase
from opcase_kernels.common import torch_kernel, torch_working


@torch_kernel("rotary_embedding")
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, *, interleaved: bool
) -> Tensor:
    rows, pairs = cos.shape
    if positions is None:
        cos, sin = cos[: x.shape[2]], sin[: x.shape[2]]
    elif ((positions < 0) | (positions >= rows)).any():
        raise opcase.BadParam(f"positions must be in [0, {rows})")
    else:
        cos, sin = cos[positions[:, None]], sin[positions[:, None]]
    # The two members of each pair get an axis of their own.
    axis, split = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    head = torch_working(x[..., : 2 * pairs]).reshape(*x.shape[:-1], *split)
    a, b = head.unbind(axis)
    turned = head * cos.unsqueeze(axis) + torch.stack((-b, a), axis) * sin.unsqueeze(axis)
    return torch.cat((turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]), -1)
