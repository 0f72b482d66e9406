"""The direct path: each tap in turn, over the positions where it meets the input.

Images are [n, group, channel, ...] and filters [group, output channel, input channel, ...].
"""

import numpy as np

from opcase_kernels.common import Array
from opcase_kernels.convolution.problem import Problem


def forward(problem: Problem, x: Array, w: Array) -> Array:
    y = np.zeros(problem.grouped(problem.y_shape), x.dtype)
    for tap, outputs, inputs in problem.overlaps():
        y[outputs] += _mix_channels(w[tap], x[inputs])
    return y


def backward_data(problem: Problem, w: Array, dy: Array) -> Array:
    dx = np.zeros(problem.grouped(problem.x_shape), dy.dtype)
    for tap, outputs, inputs in problem.overlaps():
        dx[inputs] += _mix_channels(w[tap].swapaxes(-1, -2), dy[outputs])
    return dx


def backward_filter(problem: Problem, x: Array, dy: Array) -> Array:
    dw = np.zeros(problem.grouped_filter, x.dtype)
    for tap, outputs, inputs in problem.overlaps():
        by_image = _flat(dy[outputs]) @ _flat(x[inputs]).swapaxes(-1, -2)
        dw[tap] = by_image.sum(axis=0)
    return dw


def _mix_channels(weights: Array, images: Array) -> Array:
    mixed: Array = np.ascontiguousarray(weights) @ _flat(images)
    return mixed.reshape(*mixed.shape[:3], *images.shape[3:])


def _flat(images: Array) -> Array:
    return np.ascontiguousarray(images).reshape(*images.shape[:3], -1)
