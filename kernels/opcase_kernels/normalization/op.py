"""Signatures and references of layer and RMS normalisation."""

from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, AnyArray, Array, Shape


def _activations(rng: opcase.Rng, shape: Shape) -> Array:
    """Each row has its own mean and spread, so that another row's statistics do not fit."""
    per_row = (*shape[:-1], 1)
    return rng.normal(rng.uniform(-1, 1, per_row), rng.uniform(1, 3, per_row), shape)


_ROWS = "F[*rows, cols]"
_X = Tensor(_ROWS, data=_activations, special=[300, 0])
_SHARED: dict[str, Any] = {
    "dtypes": {"F": FLOATS},
    "defaults": {"cols": 17},
    "where": ["cols >= 1", "eps > 0"],
    "portable": True,
}


def _mean(x: AnyArray) -> AnyArray:
    return opcase.namespace(x).mean(x, axis=-1, keepdims=True)


def _over_rows(x: AnyArray) -> AnyArray:
    return opcase.namespace(x).sum(x, axis=tuple(range(x.ndim - 1)))


@opcase.op(
    inputs={"x": _X, "weight": "F[cols]?"},
    outputs={"y": _ROWS},
    work="4 * prod(rows) * cols",
    **_SHARED,
)
def rms_norm(x: AnyArray, weight: AnyArray | None, *, eps: float = 1e-6) -> AnyArray:
    """y = x / sqrt(mean(x²) + eps) * weight, with the mean over the last axis."""
    y = x / opcase.namespace(x).sqrt(_mean(x * x) + eps)
    return y if weight is None else y * weight


@opcase.op(
    inputs={"x": _X, "residual": _X, "weight": "F[cols]?"},
    outputs={"y": _ROWS, "total": _ROWS},
    work="5 * prod(rows) * cols",
    **_SHARED,
)
def add_rms_norm(
    x: AnyArray, residual: AnyArray, weight: AnyArray | None, *, eps: float = 1e-6
) -> tuple[AnyArray, AnyArray]:
    """total = x + residual, and y = rms_norm(total), before or after total is rounded."""
    total = x + residual
    return rms_norm(total, weight, eps=eps), total


@opcase.op(
    inputs={"x": _X, "weight": "F[cols]?", "dy": _ROWS},
    outputs={
        "dx": _ROWS,
        "dweight": "F[cols] if weight.present",
    },
    forward="rms_norm",
    gradients={"dx": "x", "dweight": "weight", "dy": "y"},
    work="10 * prod(rows) * cols",
    **_SHARED,
)
def rms_norm_backward(
    x: AnyArray, weight: AnyArray | None, dy: AnyArray, *, eps: float = 1e-6
) -> tuple[AnyArray, AnyArray | None]:
    """The gradients of rms_norm, from its inputs. dweight is summed over all rows.

    A kernel that wants the saved 1 / sqrt(mean(x²) + eps) gets it from its own forward pass.
    """
    rms = opcase.namespace(x).sqrt(_mean(x * x) + eps)
    unit = x / rms
    dunit = dy if weight is None else dy * weight
    dx = (dunit - unit * _mean(dunit * unit)) / rms
    return dx, None if weight is None else _over_rows(dy * unit)


@opcase.op(
    inputs={"x": _X, "weight": "F[cols]?", "bias": "F[cols]?"},
    outputs={"y": _ROWS},
    work="7 * prod(rows) * cols",
    **_SHARED,
)
def layer_norm(
    x: AnyArray, weight: AnyArray | None, bias: AnyArray | None, *, eps: float = 1e-5
) -> AnyArray:
    """y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last axis.

    The variance is the biased one: it divides by cols.
    """
    y = rms_norm(x - _mean(x), weight, eps=eps)
    return y if bias is None else y + bias


@opcase.op(
    inputs={
        "x": _X,
        "weight": "F[cols]?",
        "bias": Tensor("F[cols]?", unread=lambda cols: np.ones(cols, bool)),
        "dy": _ROWS,
    },
    outputs={
        "dx": _ROWS,
        "dweight": "F[cols] if weight.present",
        "dbias": "F[cols] if bias.present",
    },
    forward="layer_norm",
    gradients={"dx": "x", "dweight": "weight", "dbias": "bias", "dy": "y"},
    work="14 * prod(rows) * cols",
    **_SHARED,
)
def layer_norm_backward(
    x: AnyArray, weight: AnyArray | None, bias: AnyArray | None, dy: AnyArray, *, eps: float = 1e-5
) -> tuple[AnyArray, AnyArray | None, AnyArray | None]:
    """The gradients of layer_norm, from its inputs. dweight and dbias are summed over all rows.

    A kernel that wants the saved mean and 1 / sqrt(var + eps) gets them from its own forward pass.
    """
    dcentred, dweight = rms_norm_backward(x - _mean(x), weight, dy, eps=eps)
    return dcentred - _mean(dcentred), dweight, None if bias is None else _over_rows(dy)
