"""Signatures and references of softmax and cross-entropy."""

from typing import Any, Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Inputs, Shape

Reduction = Literal["mean", "sum", "none"]

_AXIS_EXISTS = "-len(dims) <= axis < len(dims)"


@opcase.op(
    inputs={
        "x": Tensor(
            "F[*dims]",
            data=lambda rng, shape: rng.normal(0, 2, shape),
            special=[1000, -1000, -1e30, -np.inf],
        )
    },
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    where=[_AXIS_EXISTS],
    opt_in=["axis"],
    work="5 * prod(dims)",
)
def softmax(x: Array, *, axis: int = -1) -> Array:
    """y = exp(x) / sum(exp(x)) along `axis`, for finite x of any size.

    An element of -inf gives 0. A row of nothing but -inf gives NaN, as in PyTorch.
    """
    weights: Array = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def _probabilities(rng: opcase.Rng, shape: Shape, axis: int) -> Array:
    # Integers sum exactly, whereas the last bit of exp varies between machines.
    weights = rng.integers(100, 1000, shape) ** 3
    return np.asarray(weights / weights.sum(axis, keepdims=True))


@opcase.op(
    inputs={"y": Tensor("F[*dims]", data=_probabilities), "dy": "F[*dims]"},
    outputs={"dx": "F[*dims]"},
    dtypes={"F": FLOATS},
    where=[_AXIS_EXISTS],
    opt_in=["axis"],
    forward="softmax",
    gradients={"dx": "x", "dy": "y"},
    work="4 * prod(dims)",
)
def softmax_backward(y: Array, dy: Array, *, axis: int = -1) -> Array:
    """dx = y * (dy - sum(y * dy)) along `axis`, where y is the output of softmax."""
    return np.asarray(y * (dy - (y * dy).sum(axis, keepdims=True)))


def _targets(rng: opcase.Rng, logits: Array, ignore_index: int) -> Array:
    """Classes of finite loss, with about a fifth of the rows ignored but never the first."""
    rows, classes = logits.shape
    target = rng.integers(0, classes, rows)
    target = np.where(logits[np.arange(rows), target] == -np.inf, logits.argmax(1), target)
    target[1:][rng.uniform(0, 1, rows)[1:] < 0.2] = ignore_index
    return target


def _ignored_rows(target: Array, classes: int, ignore_index: int) -> Array:
    return np.repeat(target[:, None] == ignore_index, classes, axis=1)


_LOSS_INPUTS: Inputs = {
    "logits": Tensor(
        "F[rows, classes]",
        data=lambda rng, shape: rng.normal(0, 2, shape),
        special=[200, -200],
        unread=_ignored_rows,
    ),
    "target": Tensor("I[rows]", data=_targets),
    "weight": Tensor("F[classes]?", data=lambda rng, shape: rng.uniform(0.25, 2, shape)),
}
_LOSS: dict[str, Any] = {
    "dtypes": {"F": FLOATS, "I": ("int64", "int32")},
    "derived": {"kept": lambda rows, reduction: (rows,) if reduction == "none" else ()},
    "defaults": {"rows": 7, "classes": 11},
    "where": ["classes >= 1", "0 <= label_smoothing <= 1"],
    "opt_in": ["reduction", "ignore_index", "label_smoothing"],
    "work": "5 * rows * classes",
}


def _loss_terms(
    logits: Array,
    target: Array,
    weight: Array | None,
    reduction: Reduction,
    ignore_index: int,
    smoothing: float,
) -> tuple[Array, Array, Array]:
    """Which rows count, their log-probabilities, and the share of each in the loss."""
    classes = logits.shape[1]
    counted = target != ignore_index
    labels = target[counted]
    if ((labels < 0) | (labels >= classes)).any():
        raise opcase.BadParam(f"target must be in [0, {classes}) or equal ignore_index")
    if weight is None:
        weight = np.ones(classes, logits.dtype)
    one_hot = (labels[:, None] == np.arange(classes)).astype(logits.dtype)
    shares = ((1 - smoothing) * one_hot + smoothing / classes) * weight
    if reduction == "mean":
        shares /= weight[labels].sum()
    shifted = logits[counted] - logits[counted].max(1, keepdims=True)
    # Leaving the largest term, 1, out of the sum keeps the digits of a loss near 0.
    terms = np.exp(shifted)
    terms[np.arange(len(labels)), shifted.argmax(1)] -= 1
    return counted, shifted - np.log1p(terms.sum(1, keepdims=True)), shares


@opcase.op(
    inputs=_LOSS_INPUTS,
    outputs={"loss": "F[*kept]"},
    **_LOSS,
)
def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    """A row's loss is -weight[target] * log(softmax(logits))[target], as in PyTorch.

    `label_smoothing` spreads that share of the target evenly over all classes. A row whose target
    is `ignore_index` has loss 0; any other target outside [0, classes) is BAD_PARAM.
    "none" gives each row's loss and "sum" a scalar. "mean" divides the sum by that of
    weight[target] over the rows not ignored, and is NaN if there are none.
    """
    counted, log_p, shares = _loss_terms(
        logits, target, weight, reduction, ignore_index, label_smoothing
    )
    loss = np.zeros(len(target), logits.dtype)
    loss[counted] = np.where(shares == 0, 0, -shares * log_p).sum(1)
    if reduction == "mean" and not counted.any():
        return np.array(np.nan, logits.dtype)
    return loss if reduction == "none" else np.asarray(loss.sum())


@opcase.op(
    inputs={**_LOSS_INPUTS, "dloss": "F[*kept]"},
    outputs={"dlogits": "F[rows, classes]"},
    forward="cross_entropy",
    gradients={"dlogits": "logits", "dloss": "loss"},
    **_LOSS,
)
def cross_entropy_backward(
    logits: Array,
    target: Array,
    weight: Array | None,
    dloss: Array,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    """The gradient of cross_entropy; for a plain sum, (softmax(logits) - one_hot(target)) * dloss.

    dloss is a scalar unless `reduction` is "none". An ignored row's gradient is 0.
    """
    counted, log_p, shares = _loss_terms(
        logits, target, weight, reduction, ignore_index, label_smoothing
    )
    incoming = np.broadcast_to(dloss, target.shape)[counted, None]
    dlogits = np.zeros_like(logits)
    dlogits[counted] = (np.exp(log_p) * shares.sum(1, keepdims=True) - shares) * incoming
    return dlogits
