"""The activation functions in NumPy."""

import math

import numpy as np

from opcase_kernels.common import Array, numpy_kernel

# Below this the normal distribution's series is used, and above it the continued fraction.
_SERIES_LIMIT = 2.5


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def _normal_cdf(x: Array) -> Array:
    """NumPy has no erf. This is Φ from its density, to the precision of x."""
    series_terms, fraction_terms = (28, 72) if x.dtype == np.float64 else (17, 18)
    size, square = np.abs(x), x * x
    density = np.exp(-square / 2) / math.sqrt(2 * math.pi)
    series, fraction = np.ones_like(x), size
    for n in range(series_terms, 0, -1):
        series = 1 + series * square / (2 * n + 1)
    for n in range(fraction_terms, 0, -1):
        fraction = size + n / fraction
    tail = density / fraction
    far = np.where(x < 0, tail, 1 - tail)
    return np.asarray(np.where(size < _SERIES_LIMIT, 0.5 + density * x * series, far))


@numpy_kernel("gelu", "y")
def gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))
    return np.asarray(x * _normal_cdf(x))


@numpy_kernel("silu", "y")
def silu(x: Array) -> Array:
    return np.asarray(x * _sigmoid(x))


@numpy_kernel("swiglu", "y")
def swiglu(gate: Array, up: Array) -> Array:
    return np.asarray(gate * _sigmoid(gate) * up)
