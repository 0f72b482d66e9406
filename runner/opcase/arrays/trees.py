"""Arguments and results that nest tuples, lists and dicts."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

# The keys that lead to a leaf, from the outside in.
Place = tuple[Any, ...]


def leaves(tree: Any, place: Place = ()) -> dict[Place, Any]:
    """All that is not a container. A dataclass counts as the dict of its fields."""
    if isinstance(tree, Mapping):
        branches = dict(tree)
    elif isinstance(tree, tuple | list):
        branches = dict(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        branches = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    else:
        return {place: tree}
    found: dict[Place, Any] = {}
    for key, branch in branches.items():
        found |= leaves(branch, (*place, key))
    return found


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers around other leaves."""
    if type(tree) is dict:
        return {key: mapped(function, branch) for key, branch in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(mapped(function, branch) for branch in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(mapped(function, branch) for branch in tree)
    return function(tree)


def flat(tree: Any) -> list[Any]:
    return list(leaves(tree).values())
