"""A tensor at other sizes, with what its author evidently built in. None where that is lost."""

from collections.abc import Collection, Mapping

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, name_of, narrowed, widened
from opcase.arrays.spec import Shape
from opcase.generate.vary import floats
from opcase.generate.vary.masks import is_scattered
from opcase.generate.vary.structure import Structure


def resized(
    values: Array, shape: Shape, lengths: Mapping[int, int], others: Collection[int]
) -> Array | None:
    """`lengths` has the new length of each axis that changes, by its old one.

    `others` are the lengths of the call's other axes.
    """
    grown = [axis for axis, dim in enumerate(shape) if dim > values.shape[axis]]
    if not values.size:
        return None if grown else values.reshape(shape)
    tiled = values[
        np.ix_(*(np.arange(n) % old for n, old in zip(shape, values.shape, strict=True)))
    ]
    if name_of(values.dtype) not in INTEGERS:
        return values if shape == values.shape else _floats(values, tiled, grown)
    if values.dtype == bool:
        is_spoilt = _is_in_a_matrix(values, grown) and values.any() and not values.all()
        is_spoilt = is_spoilt and not is_scattered(values)
        return None if is_spoilt else np.asarray(tiled)
    found = _integers(values, np.asarray(tiled, np.int64), lengths, others)
    return None if found is None else narrowed(np.asarray(found), name_of(values.dtype))


def _is_in_a_matrix(values: Array, axes: Collection[int]) -> bool:
    return values.ndim > 1 and max(axes, default=-1) >= values.ndim - 2


def _floats(old: Array, tiled: Array, grown: list[int]) -> Array | None:
    given = Structure(old)
    if given.constant is not None:
        return tiled
    if _is_in_a_matrix(old, grown) and (given.is_symmetric or not given.is_full):
        return None
    if grown and not (given.arrangement or given.is_whole or given.has_powers_of_two):
        # Copies would be exact ties, and would hide a kernel that reads the wrong one.
        is_log = given.norm and not given.norm.power
        kept = tuple(map(slice, old.shape))
        other = floats.times(tiled, "resized", 0.75, 1, is_signed=given.is_signed and not is_log)
        other[kept] = tiled[kept]
        tiled = other
    if given.norm:
        tiled = narrowed(given.norm.imposed_on(widened(tiled)), given.dtype)
    return tiled if given.arrangement <= Structure(tiled).arrangement else None


def _integers(
    old: Array, tiled: Array, lengths: Mapping[int, int], others: Collection[int]
) -> Array | None:
    flat = old.reshape(-1).astype(np.int64)
    if old.itemsize == 1:
        return tiled
    if flat.size > 2 and (np.diff(flat) == 1).all() and tiled.shape != old.shape:
        return np.arange(flat[0], flat[0] + tiled.size).reshape(tiled.shape)
    is_sorted = old.ndim == 1 and flat.size > 1 and (np.diff(flat) >= 0).all()
    for before, after in lengths.items():
        if is_sorted and flat[-1] == before:  # the ends of segments
            return np.asarray(-(-flat * after // before)) if tiled.shape == old.shape else None
        if old.ndim == 1 and flat.size > 1 and flat.sum() == before:  # the lengths of segments
            ends = -(-np.cumsum(flat) * after // before)
            return np.diff(ends, prepend=0) if tiled.shape == old.shape else None
        if flat.max() <= before and not (is_sorted and flat[-1] in others):
            tiled = np.where(tiled == before, after, np.minimum(tiled, after - 1))
    for rows in (lambda x: x.reshape(1, -1), np.atleast_2d):
        if old.size > 1 and _are_distinct(rows(old)) and not _are_distinct(rows(tiled)):
            return None
    return np.sort(tiled) if is_sorted else tiled


def _are_distinct(rows: Array) -> bool:
    """Apart from negative values, which stand for none."""
    ordered = np.sort(rows)
    return bool(((np.diff(ordered) != 0) | (ordered[..., 1:] < 0)).all())


def longest_segment(values: Array) -> int:
    """If they were offsets. 0 if they cannot be."""
    is_listed = values.ndim == 1 and values.size > 1 and values.dtype.kind == "i"
    return int(np.diff(values).max()) if is_listed and np.diff(values).min() >= 0 else 0


def resized_offsets(offsets: Array, count: int, end: int) -> Array:
    """So many segments, in the old proportions over and over."""
    ends = np.cumsum(np.resize(np.diff(offsets), count), dtype=np.int64)
    return np.concatenate([[0], -(-ends * end // max(ends[-1], 1))]).astype(offsets.dtype)
