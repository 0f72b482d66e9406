"""The values that a float type can hold: how far apart they are, and which is nearest."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opcase.arrays.dtypes import Array, float_limits

# The bits of a float64 that hold its power of two.
_EXPONENT = np.uint64(0x7FF << 52)
_WIDEST = 2.0**1023


class Grid(NamedTuple):
    """A float type, as far as rounding goes. Its methods take and give float64."""

    # The largest relative error of rounding to the nearest value.
    roundoff: float
    tiniest: float
    largest: float

    @classmethod
    def of(cls, dtype: str) -> "Grid":
        return cls(*float_limits(dtype))

    def spacing(self, values: Array) -> Array:
        """One unit in the last place (ulp) of each value."""
        powers = (np.asarray(values, np.float64).view(np.uint64) & _EXPONENT).view(np.float64)
        # An infinity or a NaN gets a finite spacing, and so stays as it is when it is rounded.
        return np.asarray(np.clip(powers * (2 * self.roundoff), self.tiniest, _WIDEST))

    def nearest(self, values: Array) -> Array:
        """Rounds to even, as if the type had no largest value."""
        spacing = self.spacing(values)
        return np.asarray(np.rint(values / spacing) * spacing)

    def reach(self, codes: Array, targets: Array, *, truncating: bool = False) -> Array:
        """How far from each code, toward its target, a value may lie and still round to it."""
        if codes.dtype.kind == "c":
            real = self.reach(codes.real, targets.real, truncating=truncating)
            imaginary = self.reach(codes.imag, targets.imag, truncating=truncating)
            return np.asarray(np.hypot(real, imaginary))
        is_outward = np.abs(targets) > np.abs(codes)
        # Below a power of two the values are twice as close as above it.
        inward = self.spacing(codes * (1 - self.roundoff / 2)) / 2
        outward = self.spacing(codes) * (1.0 if truncating else 0.5)
        return np.where(is_outward, outward, inward)


def narrow_type_among(dtypes: Collection[str]) -> Grid | None:
    """The coarser of the 16-bit types in a list, which a kernel's intermediates may then have."""
    return next((Grid.of(dtype) for dtype in ("bfloat16", "float16") if dtype in dtypes), None)
