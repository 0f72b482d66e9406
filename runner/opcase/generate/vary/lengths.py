"""Lengths and segments of 0, 1 and 2, and around a block."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.generate.vary.change import Change, Values, to_values
from opcase.generate.vary.integers import Integers, is_consecutive, leaving_unread

_SMALLEST_BLOCK = 8


def other_lengths(integers: Integers) -> list[list[Change]]:
    """For each input that may hold some: a few calls, the likeliest to show a fault first."""
    found, seen = [], list[Array]()
    for name, x in integers.counts.items():
        # Equal inputs change together, and so do the forms of one set of segments.
        key = integers.segments.get(name, x)
        if any(np.array_equal(key, earlier) for earlier in seen):
            continue
        seen.append(key)
        if name in integers.segments:
            found.append(list(_other_segments(integers, name)))
        elif _may_be_lengths(x) and not integers.has_even_groups(name):
            found.append(list(_other_list(integers, name)))
    return [changes for changes in found if changes]


def _may_be_lengths(x: Array) -> bool:
    return bool(x.size == max(x.shape, default=1) and x.min() >= 0 and not is_consecutive(x))


def hard_lengths(integers: Integers, longest: int) -> list[int]:
    """Blocks are powers of two, or else a setting or an axis, as a window and a page are."""
    powers = [1 << bit for bit in range(longest.bit_length())][::-1]
    settings = [x for x in integers.values.values() if type(x) is int and x < longest]
    sizes = (*settings, *powers[:2], *sorted(integers.axes), *powers)
    blocks = [n for n in sizes if n >= _SMALLEST_BLOCK]
    near = [block + step for block in blocks for step in (1, 0, -1)]
    return [n for n in dict.fromkeys([1, 2, *near[:2], 3, *near]) if n <= longest]


def _other_list(integers: Integers, name: str) -> Iterator[Change]:
    x = integers.counts[name]
    hard = hard_lengths(integers, int(x.max()))
    groups = [hard[at : at + x.size] for at in range(0, len(hard), x.size)]
    # Slots to read and slots to write are distinct together, if the reference takes both so.
    partners = [
        other
        for other, y in integers.counts.items()
        if y.shape == x.shape and np.unique([x, y]).size == 2 * x.size
        if other not in integers.segments
    ]
    for at, lengths in enumerate((*groups[:1], *[[0]] * bool(x.min()), *groups[1:])):
        words = f"{listed(lengths)} among the values of {name}"
        change = to_values("lengths", words, _with_values(integers, lengths, [name]))
        if partners:
            together = _with_values(integers, lengths, [name, *partners])
            change = to_values("lengths", words, together, milder=change)
        yield leaving_unread(change) if not at and x.min() == x.max() else change


def _with_values(integers: Integers, lengths: Sequence[int], names: Sequence[str]) -> Values:
    """In the first of these inputs. Where they were distinct, two values change places."""
    x = integers.counts[names[0]]
    new = np.array([integers.counts[name].reshape(-1) for name in names])
    is_distinct = np.unique(x).size == x.size
    for at, length in enumerate(lengths):
        place = 0, (x.size // 2 + at) % x.size
        if is_distinct:
            new[new == length] = new[place]
        new[place] = length
    if x.size > 3 and integers.is_sorted(names[0]):
        new[0].sort()
    return integers.given({n: row.reshape(x.shape) for n, row in zip(names, new, strict=True)})


def _other_segments(integers: Integers, name: str) -> Iterator[Change]:
    old = integers.segments[name]
    count, hard = len(old), hard_lengths(integers, int(old.max()))
    plans = [dict(enumerate(hard[at : at + count - 1])) for at in range(0, len(hard), count - 1)]
    # An empty one inside, and then at both ends.
    empty = [{count // 2: 0}, {0: 0, count - 1: 0} if count > 2 else {0: 0}]
    # As long as before, for a reference that takes no short ones, and off any grid.
    nudged = {at: length + 1 for at, length in enumerate(old) if at != old.argmax()}
    words = f"segments in {name} that are a little longer or shorter"
    others = _resized_segments(old, nudged)
    milder = (
        None
        if others is None
        else to_values("lengths", words, _with_segments(integers, old, others))
    )
    for plan in (*plans[:1], empty[0], *plans[1:2], empty[1], *plans[2:]):
        if (new := _resized_segments(old, plan)) is not None:
            words = f"segments of length {listed(list(dict.fromkeys(plan.values())))} in {name}"
            yield to_values("lengths", words, _with_segments(integers, old, new), milder)
            milder = None


def _resized_segments(old: Array, plan: Mapping[int, int]) -> Array | None:
    """Some get new lengths, and the others make up the total, the shortest first."""
    new, others = old.copy(), [at for at in range(len(old)) if at not in plan]
    new[list(plan)] = list(plan.values())
    spare = int(old.sum() - new.sum())
    for at in sorted(others, key=lambda at: old[at]):
        step = int(np.clip(spare, -old[at], old.max() - old[at]))
        new[at], spare = new[at] + step, spare - step
    if spare < 0 or not others:
        return None
    new[others[-1]] += spare
    return None if np.array_equal(new, old) else new


def _with_segments(integers: Integers, old: Array, new: Array) -> Values:
    """Every input that says the same in another form follows, and so does a stated maximum."""

    def forms(lengths: Array) -> list[Array]:
        starts = np.concatenate([[0], np.cumsum(lengths)])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        places = np.arange(len(owners)) - starts[owners]
        return [starts, starts[1:], starts[:-1], lengths, owners, places, lengths.max()]

    changed = {
        name: after
        for before, after in zip(forms(old), forms(new), strict=True)
        for name, x in integers.counts.items()
        if np.array_equal(x, before)
    }
    limits = {
        name: int(new.max())
        for name, value in integers.values.items()
        if type(value) is int and value == old.max() < new.max()
    }
    return {**integers.given(changed), **limits}


def listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:6])) + (", ..." if len(numbers) > 6 else "")
