"""A list of tensors, as in "F[rows, n] for n in widths", spelt out as tensors with conditions.

Everything else then sees xs_0, xs_1 and so on, each present if `widths` is long enough. Only the
reference and Python kernels get them as one list.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from opcase.errors import DeclarationError

_T = TypeVar("_T")

MOST_ITEMS = 32
_FORM = re.compile(r"(.*\])\s+for\s+(\w+)\s+in\s+(\w+)\s*", re.DOTALL)


class TensorList(NamedTuple):
    """One list of an op's signature."""

    # The symbol or parameter that has a size for each item.
    sizes: str
    # Each item's name and type.
    items: dict[str, str]


def parse_list(name: str, text: str) -> TensorList | None:
    """None for the type of a single tensor."""
    form = _FORM.fullmatch(text)
    if not form:
        return None
    item, variable, sizes = form.groups()
    if "?" in item:
        raise DeclarationError(f"cannot read the tensor type {text!r}: a list's sizes are known")
    items = {}
    for at in range(MOST_ITEMS):
        own = re.sub(rf"\b{variable}\b", f"{sizes}[{at}]", item)
        items[f"{name}_{at}"] = f"{own} if len({sizes}) > {at}"
    return TensorList(sizes, items)


def members(lists: Mapping[str, TensorList], name: str) -> list[str]:
    """The tensors that a name stands for."""
    return list(lists[name].items) if name in lists else [name]


def spelt_out(lists: Mapping[str, TensorList], by_name: Mapping[str, _T]) -> dict[str, _T]:
    """What is said of a list is said of each of its items."""
    return {item: value for name, value in by_name.items() for item in members(lists, name)}


def grouped(lists: Mapping[str, TensorList], name: str, values: Mapping[str, Any]) -> Any:
    """The argument of that name: a tensor, None for an absent one, or a list."""
    if name not in lists:
        return values.get(name)
    return [values[item] for item in lists[name].items if values.get(item) is not None]
