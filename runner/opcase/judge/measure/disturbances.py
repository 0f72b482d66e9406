"""Two ways to disturb the steps of a traced reference: as float32 does, and as 16 bits do."""

import math
import random
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import DTYPES, INTEGERS, Array
from opcase.arrays.grid import Grid

# Noise comes from one table of this length. A prime, so that no two rows get the same numbers.
NOISE_PERIOD = 131_071
# Weights from coordinates take many values; a mask or a pooling divisor takes one to three.
_VARIED = 4
# A reference that loops over positions uses more plain fractions than any formula has constants.
_MOST_CONSTANTS = 16
# A fraction with this few bits, such as the 1/4 of doubling an image, has no rounding error.
_EXACT_FRACTION = 2.0**12
# How a kernel may hold a constant or a divisor: as it is, rounded, or as the rounded reciprocal.
CONSTANT_FORMS = ("wide", "rounded", "reciprocal")


@cache
def _noise_table() -> Array:
    """Twice over, so that a whole period can start anywhere."""
    table = np.tile(np.random.Generator(np.random.PCG64(0)).standard_normal(NOISE_PERIOD), 2)
    table.flags.writeable = False
    return table


def noise(generator: random.Random, shape: tuple[int, ...]) -> Array:
    """Standard normal numbers. Drawing each anew would take longer than most references do."""
    size, start = math.prod(shape), generator.randrange(NOISE_PERIOD)
    numbers = _noise_table()[start : start + min(size, NOISE_PERIOD)]
    return numbers.reshape(shape) if numbers.size == size else np.resize(numbers, shape)


class Weights(Disturbance):
    """Notes the weights that a run computes from positions rather than from its inputs.

    Bilinear resize takes the fraction of (i + 0.5) * scale, and a position embedding the cosine of
    i * frequency. No input moves them, but in float32 they have the absolute error of the
    coordinate. They are recognised as fractions that come from outside the trace, and that are the
    same in this run, whose inputs are moved, as in later ones.
    """

    def __init__(self) -> None:
        self._tables: set[int] = set()
        self._fractions: set[float] = set()

    def input(self, values: Array) -> Array:
        return np.asarray(values * (1 - 2.0**-20))

    def constant(self, value: float) -> float:
        if abs(value) < 1 and not (value * _EXACT_FRACTION).is_integer():
            self._fractions.add(value)
        return value

    def outsider(self, values: Array) -> Array:
        if values.size and np.abs(values).max() <= 1:
            inexact = values[np.rint(values * _EXACT_FRACTION) != values * _EXACT_FRACTION]
            if inexact.size and np.unique(inexact).size >= min(_VARIED, inexact.size / 2):
                self._tables.add(hash(values.tobytes()))
        return values

    def has_table(self, values: Array) -> bool:
        return bool(self._tables) and hash(values.tobytes()) in self._tables

    def has_fraction(self, value: float) -> bool:
        return len(self._fractions) > _MOST_CONSTANTS and value in self._fractions


class Nudges(Disturbance):
    """Gives each step a small random error, which shows how the formula passes errors on.

    A sum's error is relative to its operands and not to its result, since a kernel may as well
    compute a·c - b·c as (a - b)·c.
    """

    def __init__(self, seed: int, step: float, weights: Weights, extent: int) -> None:
        """`extent` is the length of the longest input axis that the op maps to another length."""
        self._generator = random.Random(f"steps {seed}")
        self._step, self._weights, self._extent = step, weights, extent

    def _errors(self, shape: tuple[int, ...]) -> Array:
        return self._step * noise(self._generator, shape)

    def constant(self, value: float) -> float:
        if not self._weights.has_fraction(value):
            return value
        return value + self._extent / 2 * float(self._errors(()))

    def outsider(self, values: Array) -> Array:
        if not self._weights.has_table(values):
            return values
        # A rounded coordinate can give weight to the neighbour of a position, and to no other.
        is_near = is_used = values != 0
        for axis in range(values.ndim):
            is_near = is_near | np.roll(is_used, 1, axis) | np.roll(is_used, -1, axis)
        typical_coordinate = max(self._extent, *values.shape) / 2
        return np.asarray(values + is_near * typical_coordinate * self._errors(values.shape))

    def result(self, values: Array, addends: tuple[Any, ...]) -> Array:
        sizes = np.maximum(*map(np.abs, addends)) if addends else np.abs(values)
        moved = values + sizes * self._errors(values.shape)
        return np.where(np.isfinite(values), moved, values)


class RoundedConstants(Disturbance):
    """Holds each constant in one of the forms that a kernel of a narrow type may."""

    def __init__(self, form: str, grid: Grid) -> None:
        self._form, self._grid = form, grid

    def constant(self, value: float) -> float:
        if value == 0 or not math.isfinite(value):
            return value
        direct, reciprocal = self._grid.nearest(np.array([value, 1 / value])).tolist()
        if self._form == "rounded" and direct:
            return float(direct)
        if self._form == "reciprocal" and reciprocal:
            return float(1 / reciprocal)
        return value


class Roundings(RoundedConstants):
    """Rounds each step to a narrow type, as a kernel does that keeps its intermediates in it.

    The first runs round just as the type does, each with the constants in another form. A kernel's
    steps have other values, so later runs give each value a random error of up to one roundoff.
    Equal values have equal errors, as they do in a kernel, and a value that the type holds stays
    as it is. Nothing overflows, since a kernel that overflows on the way is wrong.
    """

    def __init__(self, seed: int, grid: Grid, gain: float = 1) -> None:
        """With a `gain`, every run is random and its errors are that many times as large."""
        super().__init__(CONSTANT_FORMS[seed % len(CONSTANT_FORMS)], grid)
        self._random, self._gain = random.Random(seed), gain
        self._is_random = seed >= len(CONSTANT_FORMS) or gain != 1

    def followed(self, dtypes: Mapping[str, str]) -> list[str]:
        """What comes from wide inputs alone, as angles do from positions, is computed wide."""
        floats = [name for name, dtype in dtypes.items() if dtype not in INTEGERS]
        return [name for name in floats if DTYPES[dtypes[name]].part.bits <= 16] or list(dtypes)

    def outsider(self, values: Array) -> Array:
        return self._rounded(values)

    def divisor(self, values: Array) -> Array:
        if self._form != "reciprocal" or values.dtype.kind != "f":
            return values
        reciprocal = self._rounded(1 / values)
        is_kept = (reciprocal == 0) | ~np.isfinite(reciprocal)
        return np.where(is_kept, values, 1 / reciprocal)

    def result(self, values: Array, addends: tuple[Any, ...]) -> Array:
        return self._rounded(values)

    def _rounded(self, values: Array) -> Array:
        if values.dtype.kind == "c":
            rounded = np.array(values)
            rounded.real, rounded.imag = self._rounded(values.real), self._rounded(values.imag)
            return rounded
        nearest = self._grid.nearest(values)
        if not self._is_random:
            return nearest
        # Multiplying by a random odd number hashes a value's bits to a number between -1 and 1.
        bits = np.asarray(values, np.float64).view(np.uint64)
        hashed = (bits ^ (bits >> np.uint64(32))) * np.uint64(self._random.getrandbits(64) | 1)
        shares = np.asarray(hashed).view(np.int64) * 2.0**-63
        sizes = np.abs(values)
        largest = np.maximum(self._grid.roundoff * sizes, np.minimum(self._grid.tiniest / 2, sizes))
        return np.where(nearest == values, values, values + self._gain * shares * largest)
