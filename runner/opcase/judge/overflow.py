"""Which elements are right although they, or their expected values, are out of range."""

from dataclasses import dataclass

import numpy as np

from opcase.arrays.dtypes import PACKED, Array, are_same_special, float_limits
from opcase.judge.measure.oracle import Oracle

_CLOSE = 1e-3


@dataclass
class Overflow:
    """The rules for one output's infinities, NaN and saturated values."""

    oracle: Oracle
    name: str
    # The output's dtype; for a complex one, that of its parts.
    part: str
    expected: Array
    is_stored: bool

    def excuses(self, got: Array, index: Array, allowed: Array) -> Array:
        """`got` and `allowed` are the values at `index` of the flat output."""
        expected, largest = self.expected[index], float_limits(self.part)[2]
        excused = are_same_special(got, expected)
        too_large = np.abs(expected) + np.nan_to_num(allowed) > largest
        if got.dtype.kind == "c":
            excused |= too_large & ~np.isfinite(got)
        else:
            excused |= too_large & np.isinf(got) & (got * expected > 0)
        if self.part.startswith("float8"):  # conversions to these saturate, or give NaN
            saturated = (np.abs(got) == largest) & (got * expected > 0)
            excused |= too_large & (saturated | np.isnan(got) & (self.part != "float8_e5m2"))
        if self.part == "float8_e8m0fnu":  # it has neither a sign nor zero, and NaN stands in
            excused |= (expected <= 0) & np.isnan(got)
        if self.part in PACKED:  # these saturate, and have no code for NaN
            excused |= too_large & (np.abs(got) == largest) & (got * expected > 0)
            excused |= np.isnan(expected)
        if self.part != "float64" and not excused.all():
            excused |= self._as_in_float32(self.oracle.single, got, index)
            for nearby in self.oracle.nearby_singles if (~excused & np.isinf(got)).any() else ():
                excused |= np.isinf(got) & self._as_in_float32(nearby, got, index)
        return excused

    def _as_in_float32(self, single: dict[str, Array], got: Array, index: Array) -> Array:
        if self.name not in single:
            return np.zeros(got.shape, bool)
        theirs, expected = single[self.name].reshape(-1)[index], self.expected[index]
        signed = np.isinf(got) & (np.real(got) * np.real(expected) > 0)
        same = are_same_special(got, theirs)
        excused = ~np.isfinite(theirs) & np.isfinite(expected) & (same | signed)
        if self.is_stored:  # where the reference has no finite answer, the stored one decides
            return np.asarray(
                excused & np.isfinite(self.oracle.expected[self.name].reshape(-1)[index])
            )
        # An overflow on the way can also leave float32 with a finite value.
        close = np.isfinite(theirs) & (np.abs(got - theirs) <= _CLOSE * np.abs(theirs))
        out_of_range = ~(np.abs(expected) <= float_limits("float32")[2])
        return np.asarray(excused | out_of_range & (same | close))
