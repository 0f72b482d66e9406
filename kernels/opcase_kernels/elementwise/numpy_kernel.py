"""The elementwise ops in NumPy."""

import numpy as np

import opcase
from opcase_kernels.common import Array, numpy_kernel, present
from opcase_kernels.elementwise.log_gamma import log_gamma

_LOGARITHMS = {"MLUOP_LOG_E": np.log, "MLUOP_LOG_2": np.log2, "MLUOP_LOG_10": np.log10}


@numpy_kernel("abs", "y")
def absolute(x: Array) -> Array:
    return np.asarray(np.abs(x))


@numpy_kernel("div", "z")
def div(x: Array, y: Array) -> Array:
    return np.asarray(np.divide(x, y))


@numpy_kernel("log", "y")
def log(x: Array, *, log_base: str) -> Array:
    return np.asarray(_LOGARITHMS[log_base](x))


@numpy_kernel("sqrt", "y")
def sqrt(x: Array) -> Array:
    return np.asarray(np.sqrt(x.astype(np.float32) if x.dtype.kind == "i" else x))


@numpy_kernel("sqrt_backward", "dx")
def sqrt_backward(y: Array, dy: Array) -> Array:
    return np.asarray(0.5 * dy / y)


@numpy_kernel("lgamma", "y")
def lgamma(x: Array) -> Array:
    return log_gamma(x)


@numpy_kernel("logspace", "y")
def logspace(*, start: float, end: float, steps: int, base: float, spec: opcase.Spec) -> Array:
    y = present(spec, "y")
    # float32 cannot hold every int32.
    real = np.float64 if y.dtype in ("float64", "int32") else np.float32
    powers = np.zeros(y.size, real)
    powers[:steps] = np.power(real(base), np.linspace(start, end, steps, dtype=real))
    return powers
