"""Softmax and cross-entropy in NumPy."""

import numpy as np

import opcase
from opcase_kernels.common import Array, numpy_kernel

_BLOCK = 1024


def _peak_and_total(x: Array) -> tuple[Array, Array]:
    """Each row's maximum and its sum of exp(x - maximum), in one pass over blocks of columns."""
    # A finite start keeps a block of -inf from making -inf - -inf.
    peak = np.full((*x.shape[:-1], 1), np.finfo(x.dtype).min, x.dtype)
    total = np.zeros_like(peak)
    for start in range(0, x.shape[-1], _BLOCK):
        block = x[..., start : start + _BLOCK]
        earlier, peak = peak, np.maximum(peak, block.max(-1, keepdims=True))
        total = total * np.exp(earlier - peak) + np.exp(block - peak).sum(-1, keepdims=True)
    return peak, total


@numpy_kernel("softmax", "y")
def softmax(x: Array, *, axis: int) -> Array:
    rows = np.moveaxis(x, axis, -1)
    peak, total = _peak_and_total(rows)
    y: Array = np.exp(rows - peak) * (1 / total)
    return np.moveaxis(y, -1, axis)


@numpy_kernel("softmax_backward", "dx")
def softmax_backward(y: Array, dy: Array, *, axis: int) -> Array:
    product = y * dy
    return np.asarray(product - y * product.sum(axis, keepdims=True))


def _labels(
    logits: Array, target: Array, weight: Array | None, ignore_index: int
) -> tuple[Array, Array, Array]:
    """The rows that count, a label to index with for every row, and each class's weight."""
    classes = logits.shape[1]
    live = target.astype(np.int64) != ignore_index
    labels = np.where(live, target, 0)
    if labels.size and not 0 <= labels.min() <= labels.max() < classes:
        raise opcase.BadParam(f"target must be in [0, {classes}) or equal ignore_index")
    return live, labels, np.ones(classes, logits.dtype) if weight is None else weight


@numpy_kernel("cross_entropy", "loss")
def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Array:
    live, labels, weight = _labels(logits, target, weight, ignore_index)
    peak, total = _peak_and_total(logits)
    picked = np.take_along_axis(logits, labels[:, None], axis=1)
    loss = (1 - label_smoothing) * weight[labels] * (peak - picked + np.log(total))[:, 0]
    if label_smoothing:
        loss += label_smoothing / len(weight) * ((peak - logits + np.log(total)) @ weight)
    loss = np.where(live, loss, 0)
    if reduction == "none":
        return loss
    return np.asarray(loss.sum() / (weight[labels[live]].sum() if reduction == "mean" else 1))


@numpy_kernel("cross_entropy_backward", "dlogits")
def cross_entropy_backward(
    logits: Array,
    target: Array,
    weight: Array | None,
    dloss: Array,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Array:
    live, labels, weight = _labels(logits, target, weight, ignore_index)
    peak, total = _peak_and_total(logits)
    on_label = (1 - label_smoothing) * weight[labels]
    on_all = label_smoothing / len(weight) * weight
    dlogits = np.exp(logits - peak) * ((on_label[:, None] + on_all.sum()) / total) - on_all
    dlogits[np.arange(len(labels)), labels] -= on_label
    if reduction == "mean":
        dloss = dloss / weight[labels[live]].sum()
    return np.where(live[:, None], dlogits * np.reshape(dloss, (-1, 1)), 0)
