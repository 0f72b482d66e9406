"""The sigmoid focal loss in PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from opcase_kernels.common import torch_kernel, torch_working
from opcase_kernels.focal_loss.labels import check_labels


@torch_kernel("focal_loss_sigmoid_forward")
def forward(
    x: Tensor, target: Tensor, weight: Tensor | None, *, alpha: float, gamma: float
) -> Tensor:
    _, margin, factor = _margins(x, target, weight, alpha, gamma)
    return (-factor * logsigmoid(margin)).to(x.dtype)


@torch_kernel("focal_loss_sigmoid_backward")
def backward(
    x: Tensor, target: Tensor, weight: Tensor | None, *, alpha: float, gamma: float
) -> Tensor:
    positive, margin, factor = _margins(x, target, weight, alpha, gamma)
    log_right = logsigmoid(margin).clamp(min=torch.finfo(margin.dtype).min)
    slope = factor * (gamma * log_right.exp() * log_right - torch.sigmoid(-margin))
    return torch.where(positive, slope, -slope).to(x.dtype)


def _margins(
    x: Tensor, target: Tensor, weight: Tensor | None, alpha: float, gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The one-hot labels, the logit of the right answer, and what scales its cross entropy."""
    check_labels(target, x.shape[1], weighted=weight is not None and weight.numel() > 0)
    x = torch_working(x)
    positive = target[:, None] == torch.arange(x.shape[1], device=x.device)
    margin = torch.where(positive, x, -x)
    factor = torch.full_like(x, 1 - alpha).masked_fill_(positive, alpha)
    if gamma:
        factor *= torch.exp(gamma * logsigmoid(-margin))
    if weight is not None and weight.numel():
        factor *= weight[target.long(), None]
    return positive, margin, factor
