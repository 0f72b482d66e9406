"""The aten calls that amount to softmax or cross-entropy."""

from typing import Any

import torch
from torch import Tensor

from opcase_kernels.common import Record

_REDUCTIONS = ("none", "mean", "sum")


def _axis(x: Tensor, dim: int) -> dict[str, int]:
    """The last axis is always -1, so that kernels without an `axis` get the case."""
    return {"axis": -1 if dim == x.ndim - 1 else dim}


def _softmax(record: Record, x: Tensor, dim: int, *_: Any, **__: Any) -> None:
    if x.ndim:
        record("softmax", {"x": x}, params=_axis(x, dim))


def _softmax_backward(record: Record, dy: Tensor, y: Tensor, dim: int, *_: Any) -> None:
    if y.ndim:
        record("softmax_backward", {"y": y, "dy": dy}, params=_axis(y, dim))


def _cross_entropy(
    record: Record,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    *,
    dloss: Tensor | None = None,
) -> None:
    if logits.ndim != 2 or target.is_floating_point():
        return
    inputs = {"logits": logits, "target": target, "weight": weight, "dloss": dloss}
    record(
        "cross_entropy" if dloss is None else "cross_entropy_backward",
        {name: tensor for name, tensor in inputs.items() if tensor is not None},
        params={
            "reduction": _REDUCTIONS[reduction],
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
        },
    )


def _is_log_softmax(x: Tensor) -> bool:
    """Autograd splits cross_entropy in two, and only the second half sees the targets.

    Log-probabilities serve as logits, since they differ from them by a constant in each row.
    """
    drift = x.detach().float().logsumexp(-1).abs()
    return bool((drift <= max(16 * torch.finfo(x.dtype).eps, 1e-4)).all())


def _nll_loss(record: Record, log_p: Tensor, *arguments: Any) -> None:
    if _is_log_softmax(log_p):
        _cross_entropy(record, log_p, *arguments)


def _nll_loss_backward(record: Record, dloss: Tensor, log_p: Tensor, *arguments: Any) -> None:
    target, weight, reduction, ignore_index, _total_weight = arguments
    if _is_log_softmax(log_p):
        _cross_entropy(record, log_p, target, weight, reduction, ignore_index, dloss=dloss)


# Composite ops, such as `softmax`, reach a dispatch mode whole only in inference mode.
CALLS = {
    "softmax": _softmax,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
}
