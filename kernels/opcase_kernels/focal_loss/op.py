"""Signatures and references of the sigmoid focal loss and its gradient."""

from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array
from opcase_kernels.focal_loss.labels import check_labels


def _check(reduction: str) -> None:
    if reduction != "LOSS_REDUCTION_NONE":
        raise opcase.NotSupported(f"reduction must be LOSS_REDUCTION_NONE, not {reduction}")


def _labels(rng: opcase.Rng, N: int, C: int, spec: opcase.Spec) -> Array:
    weight = spec.get("weight")
    return rng.integers(0, C if weight and weight.size else C + 1, N)


_SIGNATURE: dict[str, Any] = {
    "inputs": {
        "x": Tensor(
            "F[N, C]",
            data=lambda rng, shape: rng.uniform(-5, 5, shape),
            special=[-100, -20, 20, 100],
        ),
        "target": Tensor("I[N]", data=_labels),
        "weight": Tensor(
            "F[weights]?",
            data=lambda rng, shape: rng.uniform(0.25, 2, shape),
            unread=lambda weight, target: ~np.isin(np.arange(weight.size), target),
        ),
    },
    "dtypes": {"F": FLOATS, "I": ["int32", "int64"]},
    "defaults": {"weights": lambda C: C},
    "check": _check,
    "hints": ["prefer"],
}
_RULES = ["weights in (0, C)", "gamma >= 0"]


def _terms(
    x: Array, target: Array, weight: Array | None, alpha: float, gamma: float
) -> tuple[Array, Array, Array, Array]:
    """Per element: ±1 for its label, ln of the right and the wrong answer's chance, its weight."""
    if weight is not None and not weight.size:
        weight = None
    check_labels(target, x.shape[1], weighted=weight is not None)
    positive = target[:, None] == np.arange(x.shape[1])
    sign = np.where(positive, 1, -1).astype(x.dtype)
    log_right, log_wrong = -np.logaddexp(0, -sign * x), -np.logaddexp(0, sign * x)
    factor = np.where(positive, alpha, 1 - alpha).astype(x.dtype)
    if gamma:
        factor *= np.exp(gamma * log_wrong)
    if weight is not None:
        factor *= weight[target, None]
    return sign, log_right, log_wrong, factor


@opcase.op(**_SIGNATURE, outputs={"loss": "F[N, C]"}, where=_RULES, work="10 * N * C")
def focal_loss_sigmoid_forward(
    x: Array, target: Array, weight: Array | None, *, alpha: float, gamma: float
) -> Array:
    """With p = sigmoid(x) and q = 1 - p, the loss is -alpha q^gamma ln p in the column of a row's
    label, and -(1 - alpha) p^gamma ln q in the others.

    All of row n is multiplied by weight[target[n]]; an empty weight counts as none.
    Labels lie in 0..C - 1. Without a weight, C is a label too, and matches no column.
    Any other label is BAD_PARAM, and any reduction is NOT_SUPPORTED.
    """
    _, log_right, _, factor = _terms(x, target, weight, alpha, gamma)
    return np.asarray(-factor * log_right)


@opcase.op(
    **_SIGNATURE,
    outputs={"dx": "F[N, C]"},
    where=[*_RULES, "gamma <= 10000"],
    forward="focal_loss_sigmoid_forward",
    gradients={"dx": "x"},
    work="16 * N * C",
)
def focal_loss_sigmoid_backward(
    x: Array, target: Array, weight: Array | None, *, alpha: float, gamma: float
) -> Array:
    """The derivative of each element of the loss by its x. There is no incoming gradient.

    It is -alpha q^gamma (q - gamma p ln p) in the column of a row's label, and
    (1 - alpha) p^gamma (p - gamma q ln q) in the others. Weights and labels are as in the forward.
    """
    sign, log_right, log_wrong, factor = _terms(x, target, weight, alpha, gamma)
    entropy = np.where(np.isinf(log_right), 0, -np.exp(log_right) * log_right)
    return np.asarray(-sign * factor * (np.exp(log_wrong) + gamma * entropy))
