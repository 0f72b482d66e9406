"""An op's typed parameters: its reference's keyword arguments, and its message's fields."""

import inspect
import types
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opcase.errors import DeclarationError, suggestion

RESERVED = ("spec", "out")
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Param:
    """One parameter of an op: a number, a bool or a name, or a list of those."""

    name: str
    kind: type
    default: Any
    is_list: bool = False
    choices: tuple[Any, ...] = ()

    @property
    def type_name(self) -> str:
        name = " | ".join(map(str, self.choices)) or self.kind.__name__
        return f"list of {name}" if self.is_list else name

    def convert(self, value: Any) -> Any:
        """The value in the parameter's type. Raises ValueError for another type."""
        if self.is_list:
            return tuple(map(self.convert_item, value if isinstance(value, tuple) else (value,)))
        if isinstance(value, tuple):
            if len(value) != 1:
                raise ValueError(f"{self.name} takes 1 value, not {len(value)}")
            (value,) = value
        return self.convert_item(value)

    def convert_item(self, value: Any) -> Any:
        if type(value) is not self.kind and (type(value), self.kind) != (int, float):
            raise ValueError(f"{self.name} is of type {self.kind.__name__}, not {value!r}")
        if self.choices and value not in self.choices:
            hint = suggestion(str(value), map(str, self.choices))
            raise ValueError(f"{self.name} cannot be {value}{hint}")
        return self.kind(value)


def declared_params(
    reference: Callable[..., Any], fields: Sequence[Param], outputs: Collection[str] = ()
) -> dict[str, Param]:
    """The fields of the op's message, and then the reference's other keyword-only arguments."""
    params = {field.name: field for field in fields}
    for name, argument in inspect.signature(reference).parameters.items():
        if argument.kind is not argument.KEYWORD_ONLY or name in (*RESERVED, *outputs):
            continue
        if name not in params:
            params[name] = _from_annotation(reference, argument)
        elif argument.default is not REQUIRED:
            params[name] = replace(params[name], default=argument.default)
    return params


def _from_annotation(reference: Callable[..., Any], argument: inspect.Parameter) -> Param:
    """A parameter without an annotation has the type of its default."""
    hint, default = argument.annotation, argument.default
    if isinstance(hint, str):
        hint = typing.get_type_hints(reference)[argument.name]
    if isinstance(default, list):
        default = tuple(default)
    if hint is REQUIRED and isinstance(default, tuple):
        hint = types.GenericAlias(tuple, type(default[0]) if default else int)
    elif hint is REQUIRED:
        hint = type(default)
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        hint = next(option for option in typing.get_args(hint) if option is not type(None))
    is_list = typing.get_origin(hint) in (tuple, list, Sequence)
    if is_list:
        hint = typing.get_args(hint)[0]
    choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
    kind = type(choices[0]) if choices else hint
    if kind not in (int, float, bool, str):
        raise DeclarationError(
            f"{reference.__name__}: annotate the parameter {argument.name} as int, float, bool, "
            "str, a Literal, or a tuple of one of those"
        )
    return Param(argument.name, kind, default, is_list, choices)
