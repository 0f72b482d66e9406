"""The rule for a right choice of the k largest, for the `accept` of ops that make one."""

import numpy as np

from opcase.arrays.dtypes import Array


def is_top_k(
    scores: Array,
    indices: Array,
    *,
    axis: int = -1,
    largest: bool = True,
    ordered: bool = True,
    tolerance: float | Array = 0.0,
) -> Array:
    """A mask of the right ones among `indices`, which name the k best `scores` along an axis.

    They must be distinct. Among scores that are within `tolerance` of each other, any choice and
    any order is right, and without `ordered` any order at all. NaN is larger than every number.
    """
    inside = (indices >= 0) & (indices < scores.shape[axis])
    picked = np.take_along_axis(scores, np.where(inside, indices, 0), axis)
    ranked = np.sort(scores, axis)
    best = np.take(np.flip(ranked, axis) if largest else ranked, range(indices.shape[axis]), axis)
    if ordered:
        are_best = _are_near(picked, best, tolerance)
    else:  # without an order, no single element of a wrong row is to blame
        are_near = _are_near(np.sort(picked, axis), np.sort(best, axis), tolerance)
        are_best = np.asarray(are_near.all(axis, keepdims=True))
    return np.asarray(inside & _are_distinct(indices, axis) & are_best)


def _are_near(first: Array, second: Array, tolerance: float | Array) -> Array:
    are_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(invalid="ignore"):
        return np.asarray(are_equal | (np.abs(first * 1.0 - second) < tolerance))


def _are_distinct(indices: Array, axis: int) -> Array:
    order = np.argsort(indices, axis)
    ranked = np.take_along_axis(indices, order, axis)
    before, after = np.diff(ranked, axis=axis, prepend=-1), np.diff(ranked, axis=axis, append=-1)
    distinct = np.empty(indices.shape, bool)
    np.put_along_axis(distinct, order, (before != 0) & (after != 0), axis)
    return distinct
