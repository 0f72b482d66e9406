"""The values that a float type can hold: how far apart they are, and which is nearest."""

from collections.abc import Collection
from typing import NamedTuple

from opcase.arrays.dtypes import float_limits
from opcase.arrays.neutral import (
    Placed,
    clipped,
    float_bits,
    from_float_bits,
    is_complex,
    namespace,
)

# The bits of a float64 that hold its power of two.
_EXPONENT = 0x7FF << 52
_WIDEST = 2.0**1023


class Grid(NamedTuple):
    """A float type, as far as rounding goes. Its methods take and give float64 of any library."""

    # The largest relative error of rounding to the nearest value.
    roundoff: float
    tiniest: float
    largest: float

    @classmethod
    def of(cls, dtype: str) -> "Grid":
        return cls(*float_limits(dtype))

    def spacing(self, values: Placed) -> Placed:
        """One unit in the last place (ulp) of each value."""
        powers = from_float_bits(float_bits(values) & _EXPONENT)
        # An infinity or a NaN gets a finite spacing, and so stays as it is when it is rounded.
        return clipped(powers * (2 * self.roundoff), self.tiniest, _WIDEST)

    def nearest(self, values: Placed) -> Placed:
        """Rounds to even, as if the type had no largest value."""
        xp = namespace(values)
        if is_complex(values):
            return self.nearest(xp.real(values)) + 1j * self.nearest(xp.imag(values))
        spacing = self.spacing(values)
        return xp.round(values / spacing) * spacing

    def reach(self, codes: Placed, targets: Placed, *, truncating: bool = False) -> Placed:
        """How far from each code, toward its target, a value may lie and still round to it."""
        xp = namespace(codes)
        if is_complex(codes):
            real = self.reach(xp.real(codes), xp.real(targets), truncating=truncating)
            imaginary = self.reach(xp.imag(codes), xp.imag(targets), truncating=truncating)
            return xp.hypot(real, imaginary)
        is_outward = xp.abs(targets) > xp.abs(codes)
        # Below a power of two the values are twice as close as above it.
        inward = self.spacing(codes * (1 - self.roundoff / 2)) / 2
        outward = self.spacing(codes) * (1.0 if truncating else 0.5)
        return xp.where(is_outward, outward, inward)


def narrow_type_among(dtypes: Collection[str]) -> Grid | None:
    """The coarser of the 16-bit types in a list, which a kernel's intermediates may then have."""
    return next((Grid.of(dtype) for dtype in ("bfloat16", "float16") if dtype in dtypes), None)
