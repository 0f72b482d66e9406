"""Random numbers that are the same on every machine and NumPy version.

NumPy promises a stable stream only for its raw bit generators, and its `log` varies with the CPU.
So everything here is built from raw bits and correctly rounded arithmetic.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.machine import on_all_cores

Size = int | Sequence[int]
# Gives numbers in [0, 1), in any thread.
Draw = Callable[[], Array]

# Normal numbers are drawn about this many at a time. It decides what a later draw gets.
_BATCH = 1 << 18


class Rng:
    """The `rng` that an op's data functions get. Equal keys give equal streams."""

    def __init__(self, *key: object) -> None:
        digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
        self._bits = np.random.PCG64(int.from_bytes(digest, "little"))

    def uniform(self, low: Any = -1.0, high: Any = 1.0, shape: Size = ()) -> Array:
        """Floats in [low, high). The bounds may be arrays that broadcast to `shape`."""
        dims = _dims(shape)
        unit = (self._bits.random_raw(math.prod(dims)) >> np.uint64(11)).view(np.int64) * 2.0**-53
        return np.asarray(unit.reshape(dims) * (high - low) + low)

    def random(self, shape: Size = ()) -> Array:
        """Floats in [0, 1), as NumPy's generators give them."""
        return self.uniform(0, 1, shape)

    def normal(self, mean: Any = 0.0, deviation: Any = 1.0, shape: Size = ()) -> Array:
        dims = _dims(shape)
        standard = polar_normals(
            lambda count: partial(self.take_turn(count).random, count),
            lambda values: log_float32(values.astype(np.float32)),
            math.prod(dims),
            np.float64,
        ).reshape(dims)
        is_real = np.result_type(standard, np.asarray(mean), np.asarray(deviation)) == np.float64
        if not is_real or np.broadcast(standard, mean, deviation).shape != dims:
            return np.asarray(standard * deviation + mean)
        # In place, since fresh memory costs a large tensor more than the arithmetic does.
        standard *= deviation
        standard += mean
        return standard

    def integers(self, low: Any, high: Any, shape: Size = ()) -> Array:
        """int64 in [low, high). The bounds may be arrays that broadcast to `shape`."""
        return np.asarray(
            np.floor(self.uniform(0, np.subtract(high, low), shape)).astype(np.int64) + low
        )

    def take_turn(self, count: int) -> "Rng":
        """One that draws the next `count` uniform numbers, which this one then skips."""
        other = copy.deepcopy(self)
        self._bits.advance(count)
        return other

    def permutation(self, count: int) -> Array:
        return np.argsort(self._bits.random_raw(count), kind="stable")


def _dims(shape: Size) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def polar_normals(
    reserve: Callable[[int], Draw], log: Callable[[Array], Array], count: int, dtype: type
) -> Array:
    """Marsaglia's polar method, in libstdc++'s order. `reserve` sets uniform numbers aside."""
    normals: Array = np.empty(count + count % 2, dtype)
    done = 0
    while (missing := count - done) > 0:
        # As many batches at once as would all be drawn one by one, whichever points are kept.
        points = min(missing, _BATCH) * 2 // 3 + 8
        sure = max(missing - _BATCH, 0) // (2 * points) + 1
        batches = [reserve(2 * points) for _ in range(sure)]
        for batch in on_all_cores(partial(_normals_of, log), batches):
            kept = batch[: normals.size - done]
            normals[done : done + kept.size] = kept
            done += kept.size
    return normals[:count]


def _normals_of(log: Callable[[Array], Array], draw: Draw) -> Array:
    """Two for each point that falls inside the unit circle."""
    points = draw().reshape(-1, 2) * 2 - 1
    radii = points[:, 0] * points[:, 0] + points[:, 1] * points[:, 1]
    inside = np.flatnonzero((radii <= 1) & (radii > 0))
    radii, pairs = radii[inside], np.empty((inside.size, 2), points.dtype)
    scales = np.sqrt(-2 * log(radii) / radii)
    pairs[:, 0] = points[:, 1][inside] * scales
    pairs[:, 1] = points[:, 0][inside] * scales
    return pairs.reshape(-1)


# The constants of the GNU C library's logf: 1/c and ln c for sixteen intervals, and a cubic.
_RECIPROCALS, _LOGS, _CUBIC = (
    np.array([float.fromhex(word) for word in words.split()])
    for words in (
        """1.661ec79f8f3be 1.571ed4aaf883d 1.49539f0f010b 1.3c995b0b80385 1.30d190c8864a5
        1.25e227b0b8ea 1.1bb4a4a1a343f 1.12358f08ae5ba 1.0953f419900a7 1 1.e608cfd9a47acp-1
        1.ca4b31f026aap-1 1.b2036576afce6p-1 1.9c2d163a1aa2dp-1 1.886e6037841edp-1
        1.767dcf5534862p-1""",
        """-1.57bf7808caadep-2 -1.2bef0a7c06ddbp-2 -1.01eae7f513a67p-2 -1.b31d8a68224e9p-3
        -1.6574f0ac07758p-3 -1.1aa2bc79c81p-3 -1.a4e76ce8c0e5ep-4 -1.1973c5a611cccp-4
        -1.252f438e10c1ep-5 0 1.aa5aa5df25984p-5 1.c5e53aa362eb4p-4 1.526e57720db08p-3
        1.bc2860d22477p-3 1.1058bc8a07ee1p-2 1.4043057b6ee09p-2""",
        "-1.00ea348b88334p-2 1.5575b0be00b6ap-2 -1.ffffef20a4123p-2",
    )
)


def log_float32(values: Array) -> Array:
    """ln of positive normal float32 values, bit for bit as the GNU C library gives it."""
    pattern = values.view(np.int32)
    shifted = pattern - np.int32(0x3F330000)
    interval, exponent = (shifted >> 19) & 15, shifted >> 23
    reduced = (pattern - (exponent << 23)).view(np.float32) * _RECIPROCALS[interval] - 1
    square = reduced * reduced
    tail = _CUBIC[0] * square + (_CUBIC[1] * reduced + _CUBIC[2])
    head = _LOGS[interval] + exponent * float.fromhex("1.62e42fefa39efp-1") + reduced
    return np.asarray(tail * square + head, np.float32)
