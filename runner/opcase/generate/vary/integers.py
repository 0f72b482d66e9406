"""A call's integer inputs, and what the reference shows of their meaning.

Nothing says which integers are indices, lengths or offsets. So new values stay between 0 and the
largest given one, unless the reference shows where their range ends. Order, distinct values and a
total that is the length of an axis are all kept.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import DTYPES, Array, integer_limits
from opcase.arrays.neutral import agree_in_float64, to_host
from opcase.generate.vary.change import Change, Values, to_values
from opcase.judge.problem import Problem

# A larger tensor stays on its device, and is only rotated.
_MOST_READ = 1 << 16
# Larger values are data, such as packed codes or a seed.
_LARGEST_INDEX = 1 << 24
_MOST_ENDS_TRIED = 4
_SMALLEST_GROUP = 4

# The problem with these changes, if the reference takes them.
Attempt = Callable[[Values], Problem | None]


class Integers:
    """The integer and boolean inputs that may be varied."""

    def __init__(
        self, own: Problem, values: Values, names: Sequence[str], attempt: Attempt
    ) -> None:
        self.own, self.values, self.attempt = own, values, attempt
        specs = own.call.inputs
        self.axes = {dim for t in (*specs.values(), *own.outputs.values()) for dim in t.shape}
        self.large = [name for name in names if specs[name].size > _MOST_READ]
        read = {name: to_host(values[name]) for name in names if name not in self.large}
        self.masks = {name: x.astype(bool) for name, x in read.items() if _is_mask(x)}
        others = {name: x for name, x in read.items() if name not in self.masks}
        # Such as quantised values and their zero points.
        self.codes = {n: x for n, x in others.items() if DTYPES[specs[n].dtype].bits <= 8}
        # What may be indices, lengths or offsets.
        self.counts = {
            name: x.astype(np.int64)
            for name, x in others.items()
            if name not in self.codes and np.abs(x).max() < _LARGEST_INDEX
        }

    @cached_property
    def segments(self) -> dict[str, Array]:
        """For the inputs that cut an axis into segments, the lengths of those."""
        found = {}
        for name, x in self.counts.items():
            if x.ndim == 1 and len(x) > 1 and x.min() >= 0:
                steps = np.diff(x) if x[0] == 0 else np.diff(x, prepend=0)
                if steps.min() >= 0 and len(steps) > 1 and x[0] < x[-1] and x[-1] in self.axes:
                    found[name] = steps
                elif x.sum() in self.axes and not is_consecutive(x):
                    found[name] = x
        return found

    def limits(self, name: str) -> tuple[int, int]:
        return integer_limits(self.own.call.inputs[name].dtype)

    def given(self, changed: Mapping[str, Array]) -> Values:
        """In the inputs' own types and places. Inputs that were equal stay so."""
        values = dict(changed)
        for name, new in changed.items():
            if name in self.counts:
                twins = (n for n, x in self.counts.items() if np.array_equal(x, self.counts[name]))
                values |= dict.fromkeys(twins, new)
        specs = self.own.call.inputs
        return {
            name: neutral.like(np.array(x, specs[name].dtype), self.values[name])
            for name, x in values.items()
        }

    def change(
        self, kind: str, words: str, name: str, new: Array, milder: Change | None = None
    ) -> Change:
        return to_values(kind, words, self.given({name: new}), milder)

    def is_sorted(self, name: str) -> bool:
        """Down its first column, or along a row if it has as few as a list of edges has."""
        table = self.values[name].reshape(len(self.values[name]), -1)
        lines = [table[:, 0], *(table if len(table) == 2 else ())]
        least = 4 if table.shape[1] == 1 else 6  # fewer are in order by chance
        seen = (neutral.glimpse(line[:256]) for line in lines if len(line) >= least)
        return any((line[1:] >= line[:-1]).all() and line[0] != line[-1] for line in seen)

    def has_even_groups(self, name: str) -> bool:
        """Whether a list has each value a multiple of a block's size, as padded experts do."""
        counts = np.unique(self.counts[name], return_counts=True)[1]
        is_list = self.counts[name].ndim == 1 and len(counts) > 1
        return is_list and bool(np.gcd.reduce(counts) >= _SMALLEST_GROUP)

    def with_last(self, name: str, value: int) -> Problem | None:
        other = self.counts[name].copy()
        other.reshape(-1)[-1] = value
        return self.attempt(self.given({name: other}))

    def end_of_range(self, name: str) -> int | None:
        """The length of an axis, if the reference takes the index below it and not that one."""
        largest, most = self.counts[name].max(), self.limits(name)[1]
        for end in sorted(n for n in self.axes if largest < n <= most)[:_MOST_ENDS_TRIED]:
            if not self.with_last(name, end):
                return end if end == largest + 1 or self.with_last(name, end - 1) else None
        return None


def leaving_unread(change: Change) -> Change:
    return replace(change, may_leave_unread=True)


def _is_mask(x: Array) -> bool:
    """Tokenizers give an attention mask as integers. A list of ones is as likely to be lengths."""
    has_rows = x.ndim > 1 and x.shape[-1] > 2
    return x.dtype == bool or bool(has_rows and x.min() >= 0 and x.max() == 1)


def have_same_results(first: Problem, second: Problem) -> bool:
    ours, theirs = first.oracle.exact, second.oracle.exact
    return all(
        ours[name].shape == theirs[name].shape and agree_in_float64(ours[name], theirs[name])
        for name in first.compared
    )


def is_consecutive(x: Array) -> bool:
    """Whether it counts up by ones, all through or in every row."""
    if x.size < 3 or x.min() < 0:
        return False
    rows = x.reshape(-1, x.shape[-1])
    is_one_count = (np.diff(x.reshape(-1)) == 1).all()
    return bool(is_one_count or (x.shape[-1] > 2 and (rows == np.arange(x.shape[-1])).all()))
