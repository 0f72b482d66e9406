"""MLU-OPS' random numbers, bit for bit: libstdc++'s MINSTD engine and its distributions."""

import math
from functools import cache
from typing import Any

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.arrays.rng import log_float32, polar_normals

_MODULUS = 2**31 - 1
_MULTIPLIER = 16807
_BLOCK = 1 << 15


@cache
def _powers() -> Array:
    """multiplier ** (i + 1), which advances the engine by a whole block at once."""
    powers = np.array([_MULTIPLIER], np.uint64)
    while powers.size < _BLOCK:
        powers = np.concatenate([powers, powers * powers[-1] % np.uint64(_MODULUS)])
    return powers


class UpstreamRng:
    """The stream of one seed, drawn in float32 or, with `double`, in float64."""

    def __init__(self, seed: int, double: bool) -> None:
        self._state = np.uint64(seed % 2**64 % _MODULUS or 1)
        self._type: Any = np.float64 if double else np.float32

    def _draws(self, count: int) -> Array:
        draws = np.empty(count, np.int64)
        for start in range(0, count, _BLOCK):
            block = _powers()[: count - start] * self._state % np.uint64(_MODULUS)
            draws[start : start + _BLOCK], self._state = block, block[-1]
        return draws - 1

    def _units(self, count: int) -> Array:
        if self._type is np.float32:
            units = self._draws(count).astype(np.float32) / np.float32(2**31)
        else:
            draws, span = self._draws(2 * count).astype(np.float64), float(_MODULUS - 1)
            units = (draws[0::2] + draws[1::2] * span) / (span * span)
        return np.asarray(np.minimum(units, np.nextafter(self._type(1), self._type(0))))

    def uniform(self, low: float, high: float, count: int) -> Array:
        lower, upper = self._type(low), self._type(high)
        if lower == upper:
            return np.full(count, lower)
        below = np.nextafter(upper, self._type(-np.inf))
        return np.asarray(self._units(count) * (below - lower) + lower)

    def normal(self, mean: float, deviation: float, count: int) -> Array:
        log = log_float32 if self._type is np.float32 else _libm_log
        standard = polar_normals(lambda n: self._units(n).copy, log, count, self._type)
        return np.asarray(standard * self._type(deviation) + self._type(mean))


def _libm_log(values: Array) -> Array:
    return np.fromiter(map(math.log, values.tolist()), np.float64, values.size)
