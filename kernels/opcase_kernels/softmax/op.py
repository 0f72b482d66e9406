"""Signatures and references of softmax and cross-entropy."""

import math
from typing import Any, Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, AnyArray, Array, Inputs, Shape, peak_along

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
    portable=True,
)
def softmax(x: AnyArray, *, axis: int = -1) -> AnyArray:
    """y = exp(x) / sum(exp(x)) along `axis`, for finite x of any size.

    An element of -inf gives 0. A row of nothing but -inf gives NaN, as in PyTorch.
    """
    xp = opcase.namespace(x)
    weights = xp.exp(x - peak_along(x, axis))
    return weights / xp.sum(weights, axis=axis, keepdims=True)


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
    portable=True,
)
def softmax_backward(y: AnyArray, dy: AnyArray, *, axis: int = -1) -> AnyArray:
    """dx = y * (dy - sum(y * dy)) along `axis`, where y is the output of softmax."""
    return y * (dy - opcase.namespace(y).sum(y * dy, axis=axis, keepdims=True))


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
    "portable": True,
}


def _log_softmax(logits: AnyArray) -> AnyArray:
    xp = opcase.namespace(logits)
    shifted = logits - peak_along(logits, 1)
    is_largest = xp.argmax(shifted, axis=1)[:, None] == xp.arange(logits.shape[1])
    # Leaving the largest term, 1, out of the sum keeps the digits of a loss near 0.
    terms = xp.exp(shifted)
    terms = xp.where(is_largest, peak_along(terms, 1) - 1, terms)
    return shifted - xp.log1p(xp.sum(terms, axis=1, keepdims=True))


def _loss_terms(
    logits: AnyArray,
    target: AnyArray,
    weight: AnyArray | None,
    reduction: Reduction,
    ignore_index: int,
    smoothing: float,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Which rows count, the log-probabilities, and the share of each in the loss.

    An ignored row has terms too, which the caller must leave out.
    """
    xp, classes = opcase.namespace(logits), logits.shape[1]
    counted = target != ignore_index
    labels = xp.where(counted, target, 0)
    if xp.any((labels < 0) | (labels >= classes)):
        raise opcase.BadParam(f"target must be in [0, {classes}) or equal ignore_index")
    if weight is None:
        weight = xp.ones(classes, dtype=logits.dtype)
    log_p = _log_softmax(xp.where(counted[:, None], logits, 0.0))
    one_hot = xp.astype(labels[:, None] == xp.arange(classes), logits.dtype)
    shares = ((1 - smoothing) * one_hot + smoothing / classes) * weight
    if reduction == "mean" and xp.any(counted):
        shares = shares / xp.sum(xp.where(counted, weight[labels], 0.0))
    return counted, log_p, shares


@opcase.op(
    inputs=_LOSS_INPUTS,
    outputs={"loss": "F[*kept]"},
    **_LOSS,
)
def cross_entropy(
    logits: AnyArray,
    target: AnyArray,
    weight: AnyArray | None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> AnyArray:
    """A row's loss is -weight[target] * log(softmax(logits))[target], as in PyTorch.

    `label_smoothing` spreads that share of the target evenly over all classes. A row whose target
    is `ignore_index` has loss 0; any other target outside [0, classes) is BAD_PARAM.
    "none" gives each row's loss and "sum" a scalar. "mean" divides the sum by that of
    weight[target] over the rows not ignored, and is NaN if there are none.
    """
    counted, log_p, shares = _loss_terms(
        logits, target, weight, reduction, ignore_index, label_smoothing
    )
    xp = opcase.namespace(logits)
    loss = xp.where(counted, xp.sum(xp.where(shares == 0, 0.0, -shares * log_p), axis=1), 0.0)
    if reduction == "mean" and not xp.any(counted):
        return xp.full((), math.nan, dtype=logits.dtype)
    return loss if reduction == "none" else xp.sum(loss)


@opcase.op(
    inputs={**_LOSS_INPUTS, "dloss": "F[*kept]"},
    outputs={"dlogits": "F[rows, classes]"},
    forward="cross_entropy",
    gradients={"dlogits": "logits", "dloss": "loss"},
    **_LOSS,
)
def cross_entropy_backward(
    logits: AnyArray,
    target: AnyArray,
    weight: AnyArray | None,
    dloss: AnyArray,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> AnyArray:
    """The gradient of cross_entropy; for a plain sum, (softmax(logits) - one_hot(target)) * dloss.

    dloss is a scalar unless `reduction` is "none". An ignored row's gradient is 0.
    """
    counted, log_p, shares = _loss_terms(
        logits, target, weight, reduction, ignore_index, label_smoothing
    )
    xp = opcase.namespace(logits)
    incoming = xp.broadcast_to(dloss, target.shape)[:, None]
    dlogits = (xp.exp(log_p) * xp.sum(shares, axis=1, keepdims=True) - shares) * incoming
    return xp.where(counted[:, None], dlogits, 0.0)
