"""Other floats that keep what the author of some evidently built into them."""

import numpy as np

from opcase.arrays.dtypes import Array, float_limits, is_whole, name_of, narrowed, widened

# Small values shrink by the first of these, and the largest by the second.
_LEAST_FACTOR, _MOST_FACTOR = 0.5, 0.75


def other_values(values: Array) -> Array:
    """Each value shrinks by a factor that depends on its size alone.

    So signs, zeros, order and equal values stay, and nothing overflows. Unlike one factor for all,
    that also changes the result of a norm. Whole numbers double, since they must stay whole.
    """
    dtype, wide = name_of(values.dtype), widened(values)
    with np.errstate(all="ignore"):
        if is_whole(wide):
            doubled = narrowed(np.asarray(2 * wide), dtype)
            return np.where(np.isfinite(widened(doubled)), doubled, values)
        sizes = np.abs(wide)
        finite = np.isfinite(sizes)
        largest = sizes.max(initial=0, where=finite)
        if _is_symmetric(wide) or _are_powers_of_two(sizes):  # which only one factor keeps so
            return narrowed(np.asarray(wide * _LEAST_FACTOR), dtype)
        factors = _LEAST_FACTOR + (_MOST_FACTOR - _LEAST_FACTOR) * np.minimum(sizes / largest, 1)
        other = _normalised_like(wide, np.where(finite, wide * factors, wide), dtype)
    return narrowed(np.asarray(other), dtype)


def _is_symmetric(values: Array) -> bool:
    """Such a matrix is often positive definite too."""
    is_square = values.ndim > 1 and values.shape[-1] == values.shape[-2] > 1
    return is_square and np.allclose(values, np.swapaxes(values, -1, -2).conj())


def _are_powers_of_two(sizes: Array) -> bool:
    return bool(np.isin(np.frexp(sizes[np.isfinite(sizes)])[0], (0, 0.5)).all())


def _normalised_like(first: Array, other: Array, dtype: str) -> Array:
    """Unit vectors, probabilities and their logarithms stay so, along whichever axis they are."""
    room = max(4 * float_limits(dtype)[0], 1e-5)

    def are_ones(totals: Array) -> bool:
        return bool(totals.any() and np.allclose(totals[totals != 0], 1, rtol=0, atol=room))

    for axis in (a for a in reversed(range(first.ndim)) if first.shape[a] > 1):
        for power in (2, 1):
            if are_ones(np.sum(np.abs(first) ** power, axis)):
                norms = np.sum(np.abs(other) ** power, axis, keepdims=True) ** (1 / power)
                return np.asarray(other / np.where(norms, norms, 1))
        if first.dtype.kind == "f" and first.max() <= 0 and are_ones(np.exp(first).sum(axis)):
            return np.asarray(other - np.log(np.exp(other).sum(axis, keepdims=True)))
    return other
