"""Random data that keeps clear of an op's thresholds and ties."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape, dtype_named

# What is still close after this many draws is left, and either decision then passes.
_MOST_DRAWS = 32
# Drawing stops early if more items than this are close, and a draw clears under a tenth of them.
_CROWD = 64


def margin(dtype: str) -> float:
    """Far more than rounding moves a coordinate of a small map, or an IoU."""
    return 0.03 if dtype_named(dtype).itemsize == 2 else 0.0005


def clear_of_jumps(draw: Callable[[], Array], gaps: Callable[[Array], Array], dtype: str) -> Array:
    """Draws items again while they are near a jump. `gaps` has the leading axes of the values."""
    values: Any = 0
    is_close, before = np.array(True), math.inf
    for _ in range(_MOST_DRAWS):
        values = np.where(is_close, draw().astype(dtype_named(dtype)).astype(np.float64), values)
        is_close = gaps(values) < margin(dtype)
        is_close = is_close.reshape(is_close.shape + (1,) * (values.ndim - is_close.ndim))
        count = int(is_close.sum())
        if not count or count > max(0.9 * before, _CROWD):
            break
        before = count
    return np.asarray(values)


def gap_to_whole(values: Array) -> Array:
    return np.asarray(np.abs(values - np.rint(values)))


def distinct(rng: opcase.Rng, shape: Shape) -> Array:
    """Values in [-1, 1) that are as far from a tie as so many can be."""
    count = math.prod(shape)
    places = rng.permutation(count) + rng.uniform(0, 0.25, count)
    return np.reshape(places * 2 / count - 1, shape)


def between(low: Any, high: Any) -> Callable[[opcase.Rng, Shape], Array]:
    """Uniform data. The bounds may be lists, with an entry for each place along the last axis."""
    return lambda rng, shape: rng.uniform(np.array(low), np.array(high), shape)
