"""Arguments and results of any build: containers, dataclasses and a user's own objects."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from opcase.arrays.adapters import framework_of

# The keys that lead to a leaf, from the outside in. An attribute's key is its name.
Place = tuple[Any, ...]
_PLAIN_VALUES = (int, float, complex, str, bytes, type(None), Enum)


def branches(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key. None for a leaf."""
    if isinstance(node, (tuple, list, deque)) and not isinstance(node, Enum):
        return dict(enumerate(node))
    if framework_of(node) or isinstance(node, _PLAIN_VALUES):
        return None
    if isinstance(node, Mapping):
        return dict(node)
    return attributes(node) if _is_record(node) else None


def attributes(node: Any) -> dict[str, Any]:
    slots = (name for kind in type(node).__mro__ for name in getattr(kind, "__slots__", ()))
    found = {name: getattr(node, name) for name in slots if name[0] != "_" and hasattr(node, name)}
    return found | getattr(node, "__dict__", {})


def _is_record(node: Any) -> bool:
    """Whether an object is its attributes, so that a copy of it serves as well."""
    if isinstance(node, SimpleNamespace):
        return True
    kind = type(node)
    is_pythons = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    # A copy of a handle would be freed twice, and one of a sentinel would not be recognised.
    if is_pythons or callable(node) or hasattr(kind, "__del__"):
        return False
    return dataclasses.is_dataclass(node) or bool(attributes(node))


def leaves(tree: Any) -> dict[Place, Any]:
    """All that is no container, by its place. None counts as nothing."""
    found: dict[Place, Any] = {}
    _add_leaves(found, tree, (), ())
    return found


def _add_leaves(found: dict[Place, Any], node: Any, place: Place, above: tuple[int, ...]) -> None:
    """Not a closure, whose reference cycle would keep tensors alive."""
    if (inside := branches(node)) is None:
        if node is not None:
            found[place] = node
    elif id(node) not in above:
        for key, branch in inside.items():
            _add_leaves(found, branch, (*place, key), (*above, id(node)))


def results_in(tree: Any) -> dict[Place, Any]:
    """Its leaves, less the named ones that only describe tensors, as a cache's dtype does."""
    found = leaves(tree).items()
    return {at: x for at, x in found if not (at and isinstance(at[-1], str) and _is_label(x))}


def _is_label(value: Any) -> bool:
    is_torchs = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    return is_torchs or isinstance(value, (np.dtype, str, Enum))


def rebuilt(tree: Any, change: Callable[[Any, Place], Any]) -> Any:
    """New containers around changed leaves. One that occurs twice still does."""
    return _rebuilt(tree, (), change, {})


def _rebuilt(
    node: Any, place: Place, change: Callable[[Any, Place], Any], made: dict[int, Any]
) -> Any:
    if id(node) in made:
        return made[id(node)]
    if (inside := branches(node)) is None:
        return change(node, place)
    built = ((key, _rebuilt(x, (*place, key), change, made)) for key, x in inside.items())
    if isinstance(node, tuple):
        return _tuple_like(node, [branch for _, branch in built])
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return dict(built)
    try:
        new = made[id(node)] = copy.copy(node)
    except TypeError:  # it wraps something of a library's own
        return node
    for key, branch in built:
        if isinstance(node, Mapping | list | deque):
            new[key] = branch
        else:  # even if it is frozen
            object.__setattr__(new, key, branch)
    return new


def _tuple_like(old: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    if all(new is item for new, item in zip(items, old, strict=True)):
        return old
    like: tuple[Any, ...] = getattr(old, "_make", type(old))(items)
    return like


def in_words(place: Place) -> str:
    return "".join(f"[{key!r}]" for key in place)
