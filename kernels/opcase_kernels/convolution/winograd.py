"""The Winograd F(2x2, 3x3) path: a 2x2 tile of outputs is At [(G g Gt) * (Bt d B)] A.

That is 16 products for each tile and pair of channels, not 36 (Lavin and Gray, "Fast Algorithms
for Convolutional Neural Networks", 2016). The gradients apply the transposed transforms.

Images are [n, group, channel, h, w] and filters [group, output channel, input channel, 3, 3].
"""

import itertools

import numpy as np

from opcase_kernels.common import Array, Shape
from opcase_kernels.convolution.problem import Problem

_BT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_AT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])


def applies(filter_size: Shape, strides: Shape, dilations: Shape) -> bool:
    return filter_size == (3, 3) and strides == dilations == (1, 1)


def forward(problem: Problem, x: Array, w: Array) -> Array:
    products = _filter_transform(w) @ _input_transform(problem, x)
    height, width = problem.y_shape[2:]
    return _join(problem, _transform(_AT, products))[..., :height, :width]


def backward_data(problem: Problem, w: Array, dy: Array) -> Array:
    products = _filter_transform(w).swapaxes(-1, -2) @ _gradient_transform(problem, dy)
    (top, left), (height, width) = problem.before, problem.x_shape[2:]
    return _join(problem, _transform(_BT.T, products))[..., top : top + height, left : left + width]


def backward_filter(problem: Problem, x: Array, dy: Array) -> Array:
    products = _gradient_transform(problem, dy) @ _input_transform(problem, x).swapaxes(-1, -2)
    return _transform(_G.T, products).transpose(2, 3, 4, 0, 1)


def _filter_transform(w: Array) -> Array:
    return _transform(_G, w.transpose(3, 4, 0, 1, 2))


def _input_transform(problem: Problem, x: Array) -> Array:
    return _transform(_BT, _split(problem, x, 4, problem.before))


def _gradient_transform(problem: Problem, dy: Array) -> Array:
    return _transform(_AT.T, _split(problem, dy, 2, (0, 0)))


def _transform(matrix: Array, tiles: Array) -> Array:
    """matrix @ tile @ matrix.T, where a tile lies along the first two axes."""
    matrix = matrix.astype(tiles.dtype)
    side, new_side = len(tiles), len(matrix)
    down = matrix @ tiles.reshape(side, -1)
    across: Array = matrix @ down.reshape(new_side, side, -1)
    return across.reshape(new_side, new_side, *tiles.shape[2:])


def _tile_counts(problem: Problem) -> tuple[int, int]:
    return (problem.y_shape[2] + 1) // 2, (problem.y_shape[3] + 1) // 2


def _split(problem: Problem, images: Array, side: int, before: Shape) -> Array:
    """The tiles that start at every second position, as [side, side, group, channel, tile]."""
    batch, groups, channels, height, width = images.shape
    (rows, columns), (top, left) = _tile_counts(problem), before
    size = 2 * rows + side - 2, 2 * columns + side - 2
    padded = np.zeros((groups, channels, batch, *size), images.dtype)
    padded[..., top : top + height, left : left + width] = images.transpose(1, 2, 0, 3, 4)
    tiles = np.empty((side, side, groups, channels, batch, rows, columns), images.dtype)
    for i, j in itertools.product(range(side), repeat=2):
        tiles[i, j] = padded[..., i : i + 2 * rows : 2, j : j + 2 * columns : 2]
    return tiles.reshape(side, side, groups, channels, -1)


def _join(problem: Problem, tiles: Array) -> Array:
    """The transpose of `_split`: tiles back in their places, summed where they overlap."""
    side, _, groups, channels, _ = tiles.shape
    batch, (rows, columns) = problem.y_shape[0], _tile_counts(problem)
    tiles = tiles.reshape(side, side, groups, channels, batch, rows, columns)
    size = 2 * rows + side - 2, 2 * columns + side - 2
    images = np.zeros((groups, channels, batch, *size), tiles.dtype)
    for i, j in itertools.product(range(side), repeat=2):
        images[..., i : i + 2 * rows : 2, j : j + 2 * columns : 2] += tiles[i, j]
    return images.transpose(2, 0, 1, 3, 4)
