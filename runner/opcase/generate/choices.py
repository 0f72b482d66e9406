"""What can be changed about a call: its sizes, and the values that its parameters might take."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from opcase.ops.call import Call
from opcase.ops.params import Param

_T = TypeVar("_T")

# The lengths to try for a list that is empty by default, such as a convolution's padding.
_LIST_LENGTHS = (1, 2, 4)


class Size(NamedTuple):
    """An integer symbol or parameter, or one entry of a list of them."""

    name: str
    entry: int | None = None

    def __str__(self) -> str:
        return self.name if self.entry is None else f"{self.name}[{self.entry}]"

    def of(self, values: Mapping[str, Any]) -> int:
        value = values[self.name]
        return int(value if self.entry is None else value[self.entry])

    def set_to(self, size: int, values: Mapping[str, Any]) -> dict[str, Any]:
        """The name's new value, by its name."""
        if self.entry is None:
            return {self.name: size}
        entries = list(values[self.name])
        entries[self.entry] = size
        return {self.name: tuple(entries)}


def sizes_in(values: Mapping[str, Any], names: Iterable[str]) -> list[Size]:
    found: list[Size] = []
    for name in names:
        value = values.get(name)
        if isinstance(value, tuple):
            found += [Size(name, at) for at, entry in enumerate(value) if type(entry) is int]
        elif type(value) is int:
            found.append(Size(name))
    return found


def axes_of(call: Call) -> list[Size]:
    """The sizes that shapes are made of."""
    op = call.op
    used = {s for n in call.inputs | call.outputs for dim in op.tensors[n].dims for s in dim.names}
    hooks = {name for hook in op.derived.values() for name in hook.names}
    names = [name for name in op.symbols if name in used | hooks]
    return sizes_in(call.scope, names + [name for name in op.params if name in op.plain_sizes])


def with_sizes(scope: Mapping[str, Any], sizes: Mapping[Size, int]) -> dict[str, Any]:
    """The new values of the names that change."""
    changed: dict[str, Any] = {}
    for size, value in sizes.items():
        changed |= size.set_to(value, {**scope, **changed})
    return changed


def other_values(param: Param, now: Any) -> list[Any]:
    """Values near the present one, which the op may well take."""
    if not param.is_list:
        return [value for value in _other_items(param, now) if value != now]
    if param.kind is not int or param.choices:
        return [(item, *now[1:]) for item in _other_items(param, now[0])] if now else []
    if not now:
        return [(item,) * length for length in _LIST_LENGTHS for item in (1, 2)]
    shifted = tuple(item + 1 for item in now)
    return list(dict.fromkeys([shifted, (now[0] + 1, *now[1:]), (*now[:-1], now[-1] + 2)]))


def _other_items(param: Param, now: Any) -> list[Any]:
    if param.choices:
        return list(param.choices)
    if param.kind is bool:
        return [False, True]
    if param.kind is float:
        # Smaller, since many are shares of 1. Halving is exact in a case file's float32.
        return [now / 2] if now else [0.5, 1.0]
    if param.kind is int and now is not None:
        return [now + 1, now + 2, now - 1] if now != 1 else [2, 3]
    return [1, 2] if param.kind is int else []


def by_turns(groups: Iterable[Iterable[_T]]) -> Iterator[_T]:
    """The first of each group, then the second of each, and so on. Each is made when it is due."""
    waiting = deque(map(iter, groups))
    while waiting:
        group = waiting.popleft()
        for item in itertools.islice(group, 1):
            yield item
            waiting.append(group)
