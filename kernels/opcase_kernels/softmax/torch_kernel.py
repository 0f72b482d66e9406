"""Softmax and cross-entropy from PyTorch's own functions."""

import torch
from torch import Tensor
from torch.nn import functional

import opcase
from opcase_kernels.common import torch_kernel, torch_working


@torch_kernel("softmax")
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return torch.softmax(x, axis)


@torch_kernel("softmax_backward")
def softmax_backward(y: Tensor, dy: Tensor, *, axis: int) -> Tensor:
    return torch._softmax_backward_data(dy, y, axis, y.dtype)


@torch_kernel("cross_entropy")
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    target, classes = target.long(), logits.shape[1]
    # On a GPU, PyTorch's own check is an assertion that ruins the context.
    if (((target < 0) | (target >= classes)) & (target != ignore_index)).any():
        raise opcase.BadParam(f"target must be in [0, {classes}) or equal ignore_index")
    # PyTorch would round the log-probabilities, and its partial sums, to 16 bits.
    loss = functional.cross_entropy(
        torch_working(logits),
        target,
        None if weight is None else torch_working(weight),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return loss.to(logits.dtype)


# An ignored row gets 0 times its softmax, so NaN in it stays.
@torch_kernel("cross_entropy_backward", nan_safe=False)
def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dloss: Tensor,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    logits = logits.detach().requires_grad_()
    with torch.enable_grad():
        loss = cross_entropy(
            logits,
            target,
            weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )
    return torch.autograd.grad(loss, logits, dloss)[0]
