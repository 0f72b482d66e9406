"""The example at other sizes. The axes that must stay equal are found from the reference."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from opcase.arrays.dtypes import Array
from opcase.arrays.neutral import to_host
from opcase.faults import IfValid
from opcase.generate.sizes import LONE_SIZES, PAST_LIMITS_TOGETHER
from opcase.generate.vary.resizing import longest_segment, resized, resized_offsets
from opcase.pairs.pair import Pair

# An input's name, and one of its axes.
Axis = tuple[str, int]
# Axes that change together. They are equal, or in proportion as values and their scales are.
Group = frozenset[Axis]

_MOST_GROUPS_TRIED = 48
_MOST_AXES_COMBINED = 5
_MOST_GROUPS = 8
_MOST_ELEMENTS = 1 << 24
# Beside a size this large the other axes shrink, to keep the call cheap.
_LARGE = 1024
# To these lengths, for the outer axes and for rows, or else to the next two.
_SHRUNK = ((2, 64), (1, 8))
# A size is left out if its check is foreseen to take longer.
_MOST_SECONDS = 3.0


class Resized(NamedTuple):
    """The same two callables, around other arguments."""

    pair: Pair
    # Completes "with ...".
    words: str
    sizes: Mapping[Group, int]
    # Whether axes that were equal no longer are.
    is_parted: bool


class OtherSizes:
    """Whoever iterates over it checks each pair before asking for the next."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._example = pair, pair.example
        example = pair.example
        self._values = {
            n: to_host(example.values[n]) for n in example.shown if n not in example.views
        }
        dims = {dim for values in self._values.values() for dim in values.shape}
        self._offsets = {
            n for n, x in self._values.items() if longest_segment(x) and x[0] == 0 and x[-1] in dims
        }
        # The groups that are only some of the axes of their length.
        self._parted: set[Group] = set()
        # The words of the sizes that were too slow.
        self.left_out: list[str] = []

    def __iter__(self) -> Iterator[Resized]:
        groups = [] if self._example.views else list(itertools.islice(self._groups(), _MOST_GROUPS))
        sizes = {g: {*LONE_SIZES, n - 1, n + 1} - {n} for g in groups for n in [self._length(g)]}
        # The small ones of every axis come first, and a length of 1 after other lengths.
        for band in (range(2, _LARGE), range(1, 2), range(_LARGE, _MOST_ELEMENTS)):
            for group in groups:
                yield from self._climb(
                    [{group: n} for n in sorted(sizes[group]) if n in band], groups
                )
        for two in (two for two in itertools.combinations(groups[:4], 2) if not two[0] & two[1]):
            ladder = [dict(zip(two, sizes, strict=True)) for sizes in PAST_LIMITS_TOGETHER]
            yield from self._climb(ladder, groups)

    def _climb(self, ladder: list[dict[Group, int]], groups: list[Group]) -> Iterator[Resized]:
        """From small to large, for as long as the check of the next is foreseen to be quick."""
        seconds, volume, power = 0.0, 1, 2.0
        for sizes in ladder:
            growth = math.prod(sizes.values()) / volume
            if seconds * growth**power > _MOST_SECONDS and volume > _LARGE // 8:
                self.left_out.append(self._in_words(sizes))
                return
            started, is_large = time.process_time(), math.prod(sizes.values()) > _LARGE
            pair = self._lightened(sizes, groups) if is_large else self._with(sizes)
            if pair is None:
                continue
            yield Resized(pair, self._in_words(sizes), sizes, bool(self._parted & {*sizes}))
            took = time.process_time() - started
            if seconds and growth >= 2:
                power = 2.0 if took / seconds > 1.5 * growth else 1.0
            seconds, volume = took, math.prod(sizes.values())

    def _lightened(self, sizes: Mapping[Group, int], groups: list[Group]) -> Pair | None:
        """A call with these sizes and the others small. Rows stay longer, as short ones cancel."""
        others = [group for group in groups if not any(group & each for each in sizes)]
        rows = [g for g in others if any(axis == self._values[n].ndim - 1 for n, axis in g)]
        for outer, row in _SHRUNK:
            shrunk = {g: min(self._length(g), row if g in rows else outer) for g in others}
            if pair := self._with({**shrunk, **sizes}):
                return pair
        return self._with(sizes)

    def _length(self, group: Group) -> int:
        """That of the group's shortest axes. For offsets, it is the number of segments."""
        return int(min(self._values[n].shape[axis] - (n in self._offsets) for n, axis in group))

    def _lengths(self, sizes: Mapping[Group, int]) -> dict[Axis, int]:
        return {
            axis: size * self._length(frozenset([axis])) // self._length(group)
            for group, size in sizes.items()
            for axis in group
        }

    def _in_words(self, sizes: Mapping[Group, int]) -> str:
        by_size = defaultdict(list)
        for (name, axis), size in sorted(self._lengths(sizes).items()):
            by_size[size].append(f"axis {axis} of {name}")
        return ", and ".join(f"{' and '.join(axes)} at {size}" for size, axes in by_size.items())

    def _groups(self) -> Iterator[Group]:
        by_length: dict[int, list[Axis]] = defaultdict(list)
        rank = max((values.ndim for values in self._values.values()), default=0)
        for name, values in self._values.items():
            for axis, length in enumerate(values.shape):
                # Any other axis of length 1 is likely to be a broadcast.
                if length > 1 or (length, axis, values.ndim) == (1, 0, rank):
                    by_length[self._length(frozenset([(name, axis)]))].append((name, axis))
        free: set[Axis] = set()
        for length, axes in by_length.items():
            is_named = any(value == length for _, value in self._example.settings.values())
            for group in self._least_groups(axes, len(axes) if is_named or length == 1 else 1):
                free |= group
                yield group
        fixed = {n: {*axes} - free for n, axes in sorted(by_length.items()) if {*axes} - free}
        for short, long in itertools.combinations(fixed, 2):
            group = frozenset(fixed[short] | fixed[long])
            if not long % short and free.isdisjoint(group) and self._is_free(group, is_last=True):
                free |= group
                yield group

    def _least_groups(self, axes: list[Axis], fewest: int) -> Iterator[Group]:
        """And all of them together, for a kernel that refuses unequal lengths."""
        places = [[each for each in axes if each[1] == at] for at in sorted({a for _, a in axes})]
        if fewest < len(axes) > _MOST_AXES_COMBINED and len(places) > 1:
            # Too many to combine in every way, so those in the same place are tried first.
            free = [some for some in places if self._is_free(frozenset(some))]
            if free:
                self._parted.update(map(frozenset, free))
                rest = [each for each in axes if not any(each in some for some in free)]
                for some in filter(None, [*free, rest]):
                    yield from self._least_groups(some, fewest)
                return
        counts, taken = range(fewest, len(axes)), set[Axis]()
        subsets = itertools.chain(*(itertools.combinations(axes, count) for count in counts))
        for group in map(frozenset, itertools.islice(subsets, _MOST_GROUPS_TRIED)):
            if taken.isdisjoint(group) and self._is_free(group):
                taken |= group
                self._parted.add(group)
                yield group
        for group in dict.fromkeys([frozenset(axes) - taken, frozenset(axes)]):
            if group and self._is_free(group, is_last=True):
                self._parted |= {group} - {frozenset(axes)}
                yield group

    def _is_free(self, group: Group, is_last: bool = False) -> bool:
        """Whether these axes can change their length without any other axis doing so.

        A reference that slices or zips accepts one direction by accident, so both are needed. One
        is enough if no other group has this length, or if the reference checks for the other.
        """
        now = self._length(group)
        for less, more in ((now - 1, now + 1), (now // 2, 2 * now)):
            longer = self._with({group: more})
            grows = longer is not None and longer.digest != self._digest
            shrinks = less > 1 and self._with({group: less}) is not None
            if grows and (shrinks or is_last or self._is_checked({group: less})):
                return True
            if shrinks and (
                self._is_checked({group: more}) or (is_last and not self._arguments({group: more}))
            ):
                return True
        return False

    def _is_checked(self, sizes: Mapping[Group, int]) -> bool:
        """Whether the reference itself rules these sizes out, and no op within it."""
        with IfValid() as attempt:
            if arguments := self._arguments(sizes):
                self._pair.with_values(arguments, is_variant=True)
        cause = attempt.error and attempt.error.kind_of_cause
        return self._example.framework == "torch" and cause in (ValueError, AssertionError)

    @cached_property
    def _digest(self) -> object:
        same = self._with({})
        return same and same.digest

    def _with(self, sizes: Mapping[Group, int]) -> Pair | None:
        """None if the reference raises."""
        with IfValid():
            if arguments := self._arguments(sizes):
                return self._pair.with_values(arguments, is_variant=True)
        return None

    def _arguments(self, sizes: Mapping[Group, int]) -> tuple[Any, ...] | None:
        """None if the structure of some input would be lost."""
        example = self._example
        wanted = self._lengths(sizes)
        axes = {axis: length + (axis[0] in self._offsets) for axis, length in wanted.items()}
        shapes = {
            name: tuple(axes.get((name, axis), dim) for axis, dim in enumerate(values.shape))
            for name, values in self._values.items()
        }
        if sum(map(math.prod, shapes.values())) > _MOST_ELEMENTS:
            return None
        lengths = {self._length(frozenset([axis])): length for axis, length in wanted.items()}
        kept = {
            d for n, x in self._values.items() for a, d in enumerate(x.shape) if (n, a) not in axes
        }
        given: dict[str, Any] = {}
        # A setting that says how long something is goes on saying so.
        follow: dict[int, int] = {}
        for name, values in self._values.items():
            if name in self._offsets:
                end = (lengths if values[-1] not in kept else {}).get(values[-1], values[-1])
                new: Array | None = resized_offsets(values, shapes[name][0] - 1, end)
            else:
                new = resized(values, shapes[name], lengths, kept)
            if new is None:
                return None
            follow |= {values.size: new.size, longest_segment(values): longest_segment(new)}
            given[name] = example.adapter.from_host(new.copy(), example.device)
            if name in example.marked:
                given[name].requires_grad_()
        follow |= lengths
        given |= {
            n: follow[x]
            for n, (_, x) in example.settings.items()
            if type(x) is int and x > 3 and x in follow
        }
        return example.around(given)[0]
