"""The GEMM path: the windows become the columns of a matrix, and each group takes one product.

Images are [n, group, channel, ...] and filters [group, output channel, input channel, ...].
"""

import math

import numpy as np

from opcase_kernels.common import Array, Shape
from opcase_kernels.convolution.problem import Problem


def forward(problem: Problem, x: Array, w: Array) -> Array:
    return _rows(w, 2) @ _columns(problem, x)


def backward_data(problem: Problem, w: Array, dy: Array) -> Array:
    columns = (_rows(w, 2).swapaxes(-1, -2) @ _rows(dy, 3)).reshape(_windows_shape(problem))
    dx = np.zeros(problem.grouped(problem.x_shape), dy.dtype)
    for tap, outputs, inputs in problem.overlaps():
        dx[inputs] += columns[tap + outputs[1:]]
    return dx


def backward_filter(problem: Problem, x: Array, dy: Array) -> Array:
    dw: Array = (_rows(dy, 3) @ _columns(problem, x).swapaxes(-1, -2)).sum(axis=0)
    return dw


def _windows_shape(problem: Problem) -> Shape:
    return (*problem.grouped(problem.x_shape)[:3], *problem.w_shape[2:], *problem.y_shape[2:])


def _columns(problem: Problem, x: Array) -> Array:
    """[n, group, channel and tap, output position]."""
    windows = np.zeros(_windows_shape(problem), x.dtype)
    for tap, outputs, inputs in problem.overlaps():
        windows[tap + outputs[1:]] = x[inputs]
    return windows.reshape(*x.shape[:2], -1, math.prod(problem.y_shape[2:]))


def _rows(array: Array, kept: int) -> Array:
    return np.ascontiguousarray(array).reshape(*array.shape[:kept], -1)
