"""Gathers and scatters, each written once so that a backward op is its forward's transpose."""

import math
from typing import Any, NamedTuple

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape

# Products are added this many at a time, which keeps a large call's temporaries small.
_BLOCK = 1 << 16


class Sparse(NamedTuple):
    """A matrix that adds weights[i] times row sources[i] of a tensor to row targets[i].

    A row is a tensor's last axis, and the three arrays broadcast to one another.
    """

    targets: Any
    sources: Any
    weights: Any

    @property
    def T(self) -> "Sparse":
        return Sparse(self.sources, self.targets, self.weights)

    def times(self, x: Array, shape: Shape) -> Array:
        targets, sources, weights = (a.ravel() for a in np.broadcast_arrays(*self, subok=True))
        width = x.shape[-1]
        rows = x.reshape(math.prod(x.shape[:-1]), width)
        total = np.zeros_like(x, shape=math.prod(shape))
        step = _BLOCK // max(width, 1) + 1
        for start in range(0, targets.size, step):
            part = slice(start, start + step)
            terms = rows[sources[part]] * weights[part, None].astype(x.dtype)
            places = targets[part, None] * width + np.arange(width)
            np.add.at(total, places.ravel(), terms.ravel())
        return total.reshape(shape)


def scattered(values: Array, rows: Array, shape: Shape) -> Array:
    """Adds each element to its own column of the row that it names, unless that is negative."""
    kept = rows >= 0
    places = rows * shape[-1] + np.arange(shape[-1])
    return Sparse(places[kept], np.flatnonzero(kept), 1).times(values[..., None], shape)


def ragged(counts: Array) -> tuple[Array, Array]:
    """For lists of these lengths laid end to end: each item's list, and its place in that."""
    owners = np.repeat(np.arange(counts.size), counts.ravel())
    return owners, np.arange(owners.size) - (np.cumsum(counts) - counts.ravel())[owners]


def ranks(groups: Array) -> Array:
    """For each item, how many earlier ones are in its group."""
    _, sizes = np.unique(groups, return_counts=True)
    _, places = ragged(sizes)
    found = np.empty(groups.size, np.int64)
    found[np.argsort(groups, kind="stable")] = places
    return found


def first_largest(values: Array, groups: Array, count: int) -> Array:
    """For each group and column, the first row that has the largest value, or -1. NaN never has."""
    best = np.full((count, values.shape[1]), -np.inf)
    np.fmax.at(best, groups, np.asarray(values))
    rows, columns = np.nonzero(np.asarray(values) == best[groups])
    places, firsts = np.unique(groups[rows] * values.shape[1] + columns, return_index=True)
    winners = np.full(best.size, -1)
    winners[places] = rows[firsts]
    return winners.reshape(best.shape)


def picked(values: Array, winners: Array, otherwise: float) -> Array:
    """The values in the rows that `first_largest` chose, and `otherwise` where it gave -1.

    A vector of values serves every column.
    """
    columns = values if values.ndim == 2 else values[:, None]
    last_row = np.full((1, columns.shape[1]), otherwise, values.dtype)
    return np.take_along_axis(np.concatenate([columns, last_row]), winners, 0)


def past(count: Any, shape: Shape) -> Array:
    """The mask of a buffer's rows from `count` on."""
    return np.asarray(np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) >= count)


def padded(rows: Array, capacity: int, filler: int = 0) -> Array:
    if len(rows) > capacity:
        raise opcase.BadParam(f"the outputs have room for {capacity} rows, but need {len(rows)}")
    spare = np.full((capacity - len(rows), *rows.shape[1:]), filler, rows.dtype)
    return np.concatenate([rows, spare])


def check_indices(name: str, indices: Array, end: Any, start: int = 0) -> None:
    """Refuses an index that is not in [start, end). `end` may have a value for each column."""
    if (wrong := ~((indices >= start) & (indices < end))).any():
        found, limit = (np.broadcast_to(each, wrong.shape)[wrong][0] for each in (indices, end))
        raise opcase.BadParam(f"{name} holds {found:g}, outside {start}..{limit - 1}")
