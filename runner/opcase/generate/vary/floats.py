"""Other floats, with the structure of the given ones."""

from functools import lru_cache

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import DTYPES, Array, float_limits
from opcase.arrays.neutral import Placed, namespace
from opcase.arrays.rng import Rng
from opcase.generate.vary.structure import Structure

# Small values shrink by the first of these, and the largest by the second.
_LEAST_FACTOR, _MOST_FACTOR = 0.5, 0.75
# Random factors repeat after so many elements. A prime, so that no two rows get the same.
_PERIOD = 4093


def other_floats(values: Placed) -> Placed:
    return fresh(Structure(values))


def fresh(given: Structure) -> Placed:
    """Nothing grows, so nothing overflows. Whole numbers double, since they must stay whole."""
    values = given.values
    if given.is_whole:
        wide = _wide(values)
        fits = abs(wide) <= float_limits(given.dtype)[2] / 2
        return neutral.narrowed(namespace(wide).where(fits, 2 * wide, wide), given.dtype)
    if given.is_signed and given.is_noise:
        return times(values, "fresh", 0.5, 1, is_signed=True)
    return values if given.is_orthogonal else shrunk(given)


def shrunk(given: Structure) -> Placed:
    """Each value shrinks by a factor that depends on its size alone.

    So signs, zeros, order and equal values stay. Unlike one factor for all, that also changes the
    result of a norm.
    """
    wide = _wide(given.values)
    xp = namespace(wide)
    with np.errstate(all="ignore"):
        if given.is_symmetric or given.has_powers_of_two:  # which only one factor keeps so
            other = wide * _LEAST_FACTOR
        else:
            shares = neutral.clipped(xp.abs(wide) / neutral.largest_finite(wide), None, 1)
            other = wide * (_LEAST_FACTOR + (_MOST_FACTOR - _LEAST_FACTOR) * shares)
        if given.has_unit_diagonal:
            other = xp.where(wide == 1, wide, other)
        elif given.norm:
            other = given.norm.imposed_on(other)
        return neutral.narrowed(other, given.dtype)


def for_a_constant(given: Structure, *, is_signed: bool) -> Placed:
    """Varied values for a constant tensor. Powers of two suit a scale, a gate and a count alike."""
    constant, values = given.constant, given.values
    if not constant:
        draws = _draws("zeros", 0.0625, 1.0 if is_signed else 0.25, is_signed)
    else:
        powers = np.floor(_draws("ones", 0, 3, False))
        powers[0] = 1
        is_count = constant > 1 and constant.is_integer()
        draws = constant * 2.0 ** (powers % 2 if is_count else -powers)
        draws[1::3] *= -1 if is_signed else 1
    return _spread(draws, values)


def times(values: Placed, key: str, least: float, most: float, *, is_signed: bool) -> Placed:
    """Each value times a random factor whose size is in that range."""
    with np.errstate(all="ignore"):
        product = values * _spread(_draws(key, least, most, is_signed), values)
    return neutral.narrowed(product, neutral.dtype_name(values))


def scaled(values: Placed, factor: float) -> Placed:
    with np.errstate(all="ignore"):
        return neutral.narrowed(_wide(values) * factor, neutral.dtype_name(values))


@lru_cache
def _draws(key: str, least: float, most: float, is_signed: bool) -> Array:
    sizes = Rng("vary", key).uniform(least, most, _PERIOD)
    signs = Rng("vary", key, "signs").uniform(-1, 1, _PERIOD) if is_signed else 1
    return np.copysign(sizes, signs).astype(np.float32)


def _spread(draws: Array, like: Placed) -> Placed:
    pattern = neutral.like(draws[: neutral.size(like)].copy(), like)
    return neutral.repeated(neutral.narrowed(pattern, neutral.dtype_name(like)), like.shape)


def _wide(values: Placed) -> Placed:
    return neutral.widened(values, single=DTYPES[neutral.dtype_name(values)].part.bits <= 16)
