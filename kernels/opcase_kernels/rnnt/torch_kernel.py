"""PyTorch's log_softmax, then mutual information's waves over the whole batch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from opcase_kernels.common import torch_kernel
from opcase_kernels.mutual_information import torch_waves
from opcase_kernels.rnnt.guards import checked_items


@torch_kernel("rnnt_loss")
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor | None,
    target_lengths: Tensor | None,
    *,
    blank: int,
    rnnt_type: str,
) -> Tensor:
    items = checked_items(tuple(logits.shape), targets, logit_lengths, target_lengths)
    B, T, points, V = logits.shape
    boxes = [[0, 0, len(labels), frames] for frames, labels in items]
    rows = torch.tensor(boxes, dtype=torch.int64, device=logits.device).reshape(B, 4)
    working = torch.promote_types(logits.dtype, torch.float32)
    log_probs = logits.log_softmax(3, dtype=working).transpose(1, 2)
    # Only padding can be out of range here.
    index = targets.long().clamp(0, V - 1)[:, :, None, None].expand(-1, -1, T, 1)
    px, py = log_probs.gather(3, index)[..., 0], log_probs[..., blank]
    if rnnt_type == "regular":
        past_end = torch.arange(T + 1, device=logits.device) >= rows[:, 3, None, None]
        px = pad(px, (0, 1)).masked_fill(past_end, -math.inf)
    elif rnnt_type == "constrained":
        px = px + py[:, 1:]
    _, ans = torch_waves.forward(px, py, rows, py.new_empty(B, points, T + 1))
    return ans.neg().to(logits.dtype)
