"""Weights that a reference computes from positions, and not from its inputs.

Bilinear resize takes the fraction of (i + 0.5)·scale, and a position embedding the cosine of
i·frequency. No input moves them, but in float32 they have the absolute error of the coordinate.
Witness: coordinates_in_float32.
"""

import random

import numpy as np

from opcase.arrays.neutral import Placed, namespace, sample
from opcase.judge.measure.noise_table import noise

# Weights from coordinates take many values; a mask or a pooling divisor takes one to three.
_VARIED = 4
# A reference that loops over positions uses more plain fractions than any formula has constants.
_MOST_CONSTANTS = 16
# A fraction with this few bits, such as the 1/4 of doubling an image, has no rounding error.
_EXACT_FRACTION = 2.0**12
_GLIMPSE = 1024
# A coordinate is on average half the extent, and is made in a step or two.
_SHARE_OF_EXTENT = 1 / 4


class Coordinates:
    """Recognises such weights among the outsiders of successive runs.

    Values that have left the trace look the same. They are told apart by changing from one run to
    the next, so nothing is moved in the first.
    """

    def __init__(self, extent: int) -> None:
        """`extent` is the length of the longest input axis that the op maps to another length."""
        self._extent = extent
        self._tables: set[bytes] = set()
        self._fractions: set[float] = set()
        self._earlier_tables: set[bytes] = set()
        self._earlier_fractions: set[float] = set()

    def start_run(self) -> None:
        self._earlier_tables, self._tables = self._tables, set()
        self._earlier_fractions, self._fractions = self._fractions, set()

    def error_of(self, value: float, generator: random.Random) -> float:
        """Of a plain number, in units of float32's relative error."""
        if not abs(value) < 1 or (value * _EXACT_FRACTION).is_integer():
            return 0.0
        self._fractions.add(value)
        if len(self._earlier_fractions) <= _MOST_CONSTANTS or value not in self._earlier_fractions:
            return 0.0
        return _SHARE_OF_EXTENT * self._extent * generator.gauss()

    def moved(self, values: Placed, generator: random.Random, error: float) -> Placed:
        if not self._is_table(values):
            return values
        # A rounded coordinate can give weight to the neighbour of a position, and to no other.
        xp = namespace(values)
        is_near = is_used = values != 0
        for axis in range(values.ndim):
            is_near = is_near | xp.roll(is_used, 1, axis=axis) | xp.roll(is_used, -1, axis=axis)
        extent = _SHARE_OF_EXTENT * max(self._extent, *values.shape)
        return xp.where(is_near, values + extent * noise(generator, values, error), values)

    def _is_table(self, values: Placed) -> bool:
        if not values.ndim:
            return False
        seen = sample(values[values != 0], _GLIMPSE)
        if not seen.size or not np.abs(seen).max() <= 1:
            return False
        inexact = seen[np.rint(seen * _EXACT_FRACTION) != seen * _EXACT_FRACTION]
        if not inexact.size or np.unique(inexact).size < min(_VARIED, inexact.size / 2):
            return False
        self._tables.add(seen.tobytes())
        return seen.tobytes() in self._earlier_tables
