"""The sigmoid focal loss in NumPy.

A positive element's loss is a negative one's at -x, so each kernel has one formula.
"""

import numpy as np

from opcase_kernels.common import Array, numpy_kernel
from opcase_kernels.focal_loss.labels import check_labels


@numpy_kernel("focal_loss_sigmoid_forward", "loss")
def forward(x: Array, target: Array, weight: Array | None, *, alpha: float, gamma: float) -> Array:
    z, scale = _as_negatives(x, target, weight, 1 - alpha, alpha)
    minus_log_p, minus_log_q = _softplus_pair(z)
    return np.asarray(scale * _power(minus_log_p, gamma) * minus_log_q)


@numpy_kernel("focal_loss_sigmoid_backward", "dx")
def backward(x: Array, target: Array, weight: Array | None, *, alpha: float, gamma: float) -> Array:
    z, scale = _as_negatives(x, target, weight, 1 - alpha, -alpha)
    minus_log_p, minus_log_q = _softplus_pair(z)
    # Kept finite, so that q ln q is 0 at q = 0.
    minus_log_q = np.minimum(minus_log_q, np.finfo(x.dtype).max)
    slope = np.exp(-minus_log_p) + gamma * np.exp(-minus_log_q) * minus_log_q
    return np.asarray(scale * _power(minus_log_p, gamma) * slope)


def _as_negatives(
    x: Array, target: Array, weight: Array | None, negative: float, positive: float
) -> tuple[Array, Array]:
    """x with its positive elements negated, and what multiplies each element's result."""
    classes = x.shape[1]
    check_labels(target, classes, weighted=weight is not None and weight.size > 0)
    (rows,) = np.nonzero(target < classes)
    z, scale = x.copy(), np.full(x.shape, negative, x.dtype)
    z[rows, target[rows]] *= -1
    scale[rows, target[rows]] = positive
    if weight is not None and weight.size:
        scale *= weight[target, None]
    return z, scale


def _softplus_pair(z: Array) -> tuple[Array, Array]:
    """ln(1 + e^-z) and ln(1 + e^z), with no overflow and no 1 - p."""
    tail = np.log1p(np.exp(-np.abs(z)))
    return np.maximum(-z, 0) + tail, np.maximum(z, 0) + tail


def _power(minus_log: Array, gamma: float) -> Array | float:
    return np.exp(-gamma * minus_log) if gamma else 1.0
