"""The `numpy` backend: the guards, then the path that `algo` or the selector names."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, dtype_named, present, working
from opcase_kernels.convolution import direct, gemm, guards, selector, winograd
from opcase_kernels.convolution.problem import Problem

_PATHS = {selector.DIRECT: direct, selector.GEMM: gemm, selector.WINOGRAD: winograd}


@opcase.kernel("convolution_forward", "numpy", guards=True)
@np.errstate(all="ignore")
def forward(x: Array, w: Array, bias: Array | None, *, spec: opcase.Spec, **params: Any) -> Array:
    problem = guards.check_forward(spec, params)
    x = _load(spec, "x", x).reshape(problem.grouped(problem.x_shape))
    w = _load(spec, "w", w).reshape(problem.grouped_filter)
    if problem.is_empty:
        y = np.zeros(problem.y_shape, x.dtype)
    else:
        y = _run(problem, params["algo"], lambda path: path.forward, x, w).reshape(problem.y_shape)
    if bias is not None:
        y += working(bias).reshape(-1, *(1,) * len(problem.strides))
    return _store(spec, "y", y)


@opcase.kernel("convolution_backward_data", "numpy", guards=True)
@np.errstate(all="ignore")
def backward_data(
    input_sizes: Array, w: Array, dy: Array, *, spec: opcase.Spec, **params: Any
) -> Array:
    problem = guards.check_backward_data(input_sizes, spec, params)
    if problem.is_empty:
        return _store(spec, "dx", np.zeros(problem.x_shape, np.float32))
    w = _load(spec, "w", w).reshape(problem.grouped_filter)
    dy = _load(spec, "dy", dy).reshape(problem.grouped(problem.y_shape))
    dx = _run(problem, params["algo"], lambda path: path.backward_data, w, dy)
    return _store(spec, "dx", dx.reshape(problem.x_shape))


@opcase.kernel("convolution_backward_filter", "numpy", guards=True)
@np.errstate(all="ignore")
def backward_filter(
    x: Array, filter_sizes: Array, dy: Array, *, spec: opcase.Spec, **params: Any
) -> Array:
    problem = guards.check_backward_filter(filter_sizes, spec, params)
    if problem.is_empty:
        return _store(spec, "dw", np.zeros(problem.w_shape, np.float32))
    x = _load(spec, "x", x).reshape(problem.grouped(problem.x_shape))
    dy = _load(spec, "dy", dy).reshape(problem.grouped(problem.y_shape))
    dw = _run(problem, params["algo"], lambda path: path.backward_filter, x, dy)
    return _store(spec, "dw", dw.reshape(problem.w_shape))


def _run(
    problem: Problem,
    algo: str,
    step: Callable[[ModuleType], Callable[..., Array]],
    *operands: Array,
) -> Array:
    path = _PATHS[selector.resolve(algo, selector.ConvParameters.of(problem))]
    result = step(path)(problem, *operands)
    if path is winograd and not np.isfinite(result).all():
        # Its transforms turn an infinity into NaN, and spread NaN over a whole tile.
        return step(gemm)(problem, *operands)
    return result


def _load(spec: opcase.Spec, name: str, array: Array) -> Array:
    return working(present(spec, name).to_logical(array))


def _store(spec: opcase.Spec, name: str, logical: Array) -> Array:
    tensor = present(spec, name)
    return np.ascontiguousarray(tensor.from_logical(logical), dtype_named(tensor.dtype))
