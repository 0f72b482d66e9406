"""Layer and RMS normalisation in NumPy."""

import numpy as np

from opcase_kernels.common import Array, numpy_kernel


def _row_mean(first: Array, second: Array) -> Array:
    """The mean of the products in each row, as a column."""
    return np.asarray(np.einsum("ij,ij->i", first, second)[:, None] / first.shape[1])


def _standardised(x: Array, eps: float, *, centre: bool) -> tuple[Array, Array]:
    """x as a matrix of normalised rows, and the factor that scaled each."""
    rows = x.reshape(-1, x.shape[-1])
    if centre:
        # The second pass takes off the first one's rounding error, which is relative to the mean.
        rows = rows - rows.mean(1, keepdims=True)
        rows -= rows.mean(1, keepdims=True)
    rstd = (_row_mean(rows, rows) + eps) ** -0.5
    return rows * rstd, rstd


def _forward(
    x: Array, weight: Array | None, bias: Array | None, eps: float, *, centre: bool
) -> Array:
    y, _ = _standardised(x, eps, centre=centre)
    if weight is not None:
        y *= weight
    if bias is not None:
        y += bias
    return y.reshape(x.shape)


def _backward(
    x: Array, weight: Array | None, dy: Array, eps: float, *, centre: bool
) -> tuple[Array, Array, Array]:
    unit, rstd = _standardised(x, eps, centre=centre)
    dy = dy.reshape(unit.shape)
    scaled = dy if weight is None else dy * weight
    along = unit * _row_mean(scaled, unit)
    if centre:
        along += scaled.mean(1, keepdims=True)
    return ((scaled - along) * rstd).reshape(x.shape), np.einsum("ij,ij->j", dy, unit), dy.sum(0)


@numpy_kernel("layer_norm", "y")
def layer_norm(x: Array, weight: Array | None, bias: Array | None, *, eps: float) -> Array:
    return _forward(x, weight, bias, eps, centre=True)


@numpy_kernel("layer_norm_backward", "dx", "dweight", "dbias")
def layer_norm_backward(
    x: Array, weight: Array | None, bias: Array | None, dy: Array, *, eps: float
) -> tuple[Array, ...]:
    return _backward(x, weight, dy, eps, centre=True)


@numpy_kernel("rms_norm", "y")
def rms_norm(x: Array, weight: Array | None, *, eps: float) -> Array:
    return _forward(x, weight, None, eps, centre=False)


@numpy_kernel("rms_norm_backward", "dx", "dweight")
def rms_norm_backward(
    x: Array, weight: Array | None, dy: Array, *, eps: float
) -> tuple[Array, ...]:
    return _backward(x, weight, dy, eps, centre=False)[:2]
