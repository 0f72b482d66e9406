"""Indices that stand for "none", where the reference has a rule for them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.generate.vary.change import Change
from opcase.generate.vary.integers import Integers, have_same_results, leaving_unread

# PyTorch's losses ignore this label. A kernel is often meant for data without it.
_IGNORE_INDEX = -100
_FAR_OUT = 1 << 20
_MOST_AXES_TRIED = 3


def with_markers(
    integers: Integers, defaults: Iterable[Any], is_thorough: bool
) -> Iterator[Change]:
    """Those are -1, a negative setting or default such as `ignore_index`, and the example's."""
    settings = [x for x in (*integers.values.values(), *defaults) if type(x) is int and x < 0]
    markers = dict.fromkeys([-1, *settings, *[_IGNORE_INDEX] * is_thorough])
    for name, x in integers.counts.items():
        if integers.limits(name)[0] >= 0 or name in integers.segments:
            continue
        if x.min() >= 0:
            found = (marker for marker in markers if _means_none(integers, name, marker))
            yield from (_placed(integers, name, marker) for marker in found)
        elif is_thorough and np.unique(x[x < 0]).size == 1 and x.max() > 0:
            yield _placed(integers, name, int(x.min()))


def _placed(integers: Integers, name: str, marker: int) -> Change:
    """From the hardest places to the mildest, in case the reference takes only some."""
    x, change = integers.counts[name], None
    words = f"{marker} in {name}, which the reference takes for none"
    for new in _places(x, marker):
        change = integers.change("minus-one", words, name, new.reshape(x.shape), change)
    assert change
    return leaving_unread(change)


def _places(x: Array, marker: int) -> Iterator[Array]:
    """Each has those before it too."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1).copy()
    # Padding comes last in a row. In a list, an entry may be dropped anywhere.
    places: list[tuple[int, int | slice]] = [(-1, -1), (len(rows) // 3, -1)]
    if len(rows) > 3 and (x.ndim == 1 or x.min() >= 0):  # unless the example pads only at the end
        places.append((0, 0))
    if len(rows) > 2 and x.ndim > 1:
        places.append((len(rows) // 2, slice(None)))
    for place in places:
        rows[place] = marker
        yield rows.copy()


def _means_none(integers: Integers, name: str, marker: int) -> bool:
    """Whether the reference has a rule for it, and does not wrap, clip or overlook it."""
    largest, none = int(integers.counts[name].max()), integers.with_last(name, marker)
    if none is None:
        return False

    def is_like(value: int) -> bool:
        other = integers.with_last(name, value)
        return other is not None and have_same_results(other, none)

    below = integers.with_last(name, marker - 1)
    if below is None:  # it checks the range itself, unless its axis is just that long
        return -marker not in integers.axes or not is_like(0)
    if not have_same_results(below, none):
        # It wraps the value below. Does it wrap this one?
        ends = sorted(end for end in integers.axes if end > max(largest, -marker))
        for end in itertools.islice(ends, _MOST_AXES_TRIED):
            wrapped = integers.with_last(name, end + marker - 1)
            if wrapped and have_same_results(wrapped, below):
                return not is_like(end + marker)
        return False
    size = max(tensor.size for tensor in integers.own.call.inputs.values())
    far_out = min(size + largest, _FAR_OUT, integers.limits(name)[1])
    return marker == -1 and not integers.with_last(name, far_out) and not is_like(0)
