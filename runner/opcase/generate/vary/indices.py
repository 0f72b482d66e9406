"""Other indices in range, and other values in the place of integer zeros."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import Array
from opcase.arrays.rng import Rng
from opcase.generate.vary.change import Change, Values
from opcase.generate.vary.integers import Integers, have_same_results, is_consecutive

# Offsets and zero points that are all 0 get values below this.
_END_OF_OFFSETS = 4


def other_indices(integers: Integers) -> Iterator[Change]:
    """These can share one call."""
    movable = []
    for name, x in integers.counts.items():
        if name in integers.segments:
            continue
        if not x.any():
            yield from _for_zeros(integers, name, integers.end_of_range(name))
        elif is_consecutive(x):
            yield integers.change(
                "indices", f"other indices in {name}", name, _scattered(integers, name)
            )
        elif x.ndim and len(x) > 1 and not integers.has_even_groups(name):
            movable.append(name)
    for name in (name for name, x in integers.codes.items() if not x.any()):
        yield from _for_zeros(integers, name, None)
    movable += integers.large
    # Those with one row each for the same things may well belong together.
    if movable and not integers.segments and not any(map(integers.is_sorted, movable)):
        words = f"the rows of {' and '.join(movable)} rotated"
        yield Change("indices", words, partial(_rotated, movable))


def hard_indices(integers: Integers, with_ends: bool) -> Iterator[Change]:
    """The uneven loads that random routing never has, and the ends of a range, which cost runs."""
    for name, x in integers.counts.items():
        if name in integers.segments or x.size < 2 or x.min() == x.max():
            continue
        if is_consecutive(x):
            if with_ends and x.min() > 1 and len(integers.counts) == 1:
                yield integers.change("indices", f"{name} counting from 0", name, x - x.min())
            continue
        if x.min() < 0 or integers.is_sorted(name) or integers.has_even_groups(name):
            continue
        # With these it may make distinct slots, or the distinct pairs of a graph's edges.
        partners = [
            y for other, y in integers.counts.items() if other != name and y.shape == x.shape
        ]
        repeats = 2 * np.unique(x).size <= x.size and not _are_ragged_rows(x)
        if repeats and len(x) > 2 and not partners:
            words = f"every row of {name} like its first"
            yield integers.change("indices", words, name, np.broadcast_to(x[:1], x.shape))
        elif with_ends and (end := integers.end_of_range(name)):
            at_ends = x.copy()
            for old, new in ((x.min(), 0), (x.max(), end - 1)):
                at_ends[x == old] = old if np.isin(new, partners) else new
            if not np.array_equal(at_ends, x):
                yield integers.change("indices", f"the ends of its range in {name}", name, at_ends)


def _are_ragged_rows(x: Array) -> bool:
    """Whether only its padding repeats, as in a table of pages."""
    values, counts = np.unique(x, return_counts=True)
    return bool(values.size > 2 and np.count_nonzero(counts > 1) == 1)


def _for_zeros(integers: Integers, name: str, end: int | None) -> Iterator[Change]:
    """Not for counters and flags that only the kernel uses, which the reference ignores."""
    shape = integers.own.call.inputs[name].shape
    if end != 1:
        other = Rng("indices", name).integers(1, end or _END_OF_OFFSETS, shape)
        changed = integers.attempt(integers.given({name: other}))
        if changed and not have_same_results(changed, integers.own):
            yield integers.change("indices", f"other values than 0 in {name}", name, other)


def _scattered(integers: Integers, name: str) -> Array:
    """In the place of 0, 1, 2, ..., which a kernel may ignore and still pass."""
    x, rng = integers.counts[name], Rng("indices", name)
    distinct, inverse = np.unique(x, return_inverse=True)
    end = integers.end_of_range(name) or int(x.max()) + 1
    chosen = np.unique(rng.integers(0, end, 8 * len(distinct)))
    chosen = chosen[rng.permutation(len(chosen))][: len(distinct)]
    if len(chosen) < len(distinct) or end == len(distinct):
        chosen = distinct[rng.permutation(len(distinct))]
    elif x.ndim == 1:
        chosen = np.sort(chosen)
    return np.asarray(chosen[inverse].reshape(x.shape))


def _rotated(names: Sequence[str], values: Values) -> Values:
    return {n: neutral.namespace(values[n]).roll(values[n], 1, axis=0) for n in names}
