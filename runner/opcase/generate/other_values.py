"""Other floats that keep what the author of some evidently built into them.

Each structure is first looked for in a glimpse, so that ordinary data costs few passes.
"""

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import DTYPES, float_limits
from opcase.arrays.neutral import Placed, namespace

# Small values shrink by the first of these, and the largest by the second.
_LEAST_FACTOR, _MOST_FACTOR = 0.5, 0.75
_GLIMPSE = 256


def other_values(values: Placed) -> Placed:
    """Each value shrinks by a factor that depends on its size alone.

    So signs, zeros, order and equal values stay, and nothing overflows. Unlike one factor for all,
    that also changes the result of a norm. Whole numbers double, since they must stay whole.
    """
    dtype, xp = neutral.dtype_name(values), namespace(values)
    wide = neutral.widened(values, single=DTYPES[dtype].part.bits <= 16)
    with np.errstate(all="ignore"):
        if neutral.is_whole(wide):
            fits = xp.abs(wide) <= float_limits(dtype)[2] / 2
            return neutral.narrowed(xp.where(fits, 2 * wide, wide), dtype)
        if _is_symmetric(wide) or _are_powers_of_two(wide):  # which only one factor keeps so
            return neutral.narrowed(wide * _LEAST_FACTOR, dtype)
        factors = xp.abs(wide)
        factors /= neutral.largest_finite(factors)
        factors = neutral.clipped(factors, None, 1)
        factors *= _MOST_FACTOR - _LEAST_FACTOR
        factors += _LEAST_FACTOR
        return neutral.narrowed(_normalised_like(wide, wide * factors, dtype), dtype)


def _is_symmetric(values: Placed) -> bool:
    """Such a matrix is often positive definite too."""
    if not (values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1):
        return False
    xp = namespace(values)

    def is_so(part: Placed) -> bool:
        return bool(
            xp.all(xp.abs(part - xp.conj(xp.matrix_transpose(part))) <= 1e-5 * xp.abs(part))
        )

    return is_so(values[..., :4, :4]) and is_so(values)


def _are_powers_of_two(values: Placed) -> bool:
    def are_so(part: Placed) -> bool:
        xp = namespace(part)
        powers = neutral.finite_or_zero(xp.log2(xp.abs(part)))
        return bool(xp.all(powers == xp.round(powers)))

    return are_so(neutral.sample(values, _GLIMPSE)) and are_so(values)


def _normalised_like(first: Placed, other: Placed, dtype: str) -> Placed:
    """Unit vectors, probabilities and their logarithms stay so, along whichever axis they are."""
    xp, room = namespace(first), max(4 * float_limits(dtype)[0], 1e-5)

    def totals(values: Placed, axis: int, power: int | None) -> Placed:
        terms = xp.abs(values) ** power if power else xp.abs(xp.exp(values))
        return xp.sum(terms, axis=axis, keepdims=True)

    def are_ones(sums: Placed) -> bool:
        return bool(xp.all((sums == 0) | (xp.abs(sums - 1) <= room)))

    for axis in (a for a in reversed(range(first.ndim)) if first.shape[a] > 1):
        line = first[tuple(slice(None) if a == axis else slice(1) for a in range(first.ndim))]
        for power in (2, 1, None):
            if are_ones(totals(line, axis, power)) and are_ones(totals(first, axis, power)):
                sums = totals(other, axis, power)
                sums = xp.where(sums == 0, 1.0, sums)
                return other / sums ** (1 / power) if power else other - xp.log(sums)
    return other
