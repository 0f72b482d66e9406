"""An op's typed parameters: its reference's keyword arguments, and its message's fields."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opcase import schema
from opcase.errors import DeclarationError, suggestion

RESERVED = ("spec", "out")
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Param:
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


def declared_params(reference: Callable[..., Any], message: str | None) -> dict[str, Param]:
    params = _from_message(message) if message else {}
    for name, argument in inspect.signature(reference).parameters.items():
        if argument.kind is not argument.KEYWORD_ONLY or name in RESERVED:
            continue
        if name not in params:
            params[name] = _from_annotation(reference, argument)
        elif argument.default is not REQUIRED:
            params[name] = replace(params[name], default=argument.default)
    return params


def _from_message(message: str) -> dict[str, Param]:
    fields = schema.node_class().DESCRIPTOR.fields_by_name
    if message not in fields or fields[message].message_type is None:
        raise DeclarationError(f"the schema has no parameter message {message}; see --proto")
    params = {}
    for field in fields[message].message_type.fields:
        if field.message_type is not None:
            continue
        kinds = {field.CPPTYPE_FLOAT: float, field.CPPTYPE_DOUBLE: float, field.CPPTYPE_BOOL: bool}
        kind = (kinds | {field.CPPTYPE_ENUM: str, field.CPPTYPE_STRING: str}).get(
            field.cpp_type, int
        )
        choices = tuple(value.name for value in field.enum_type.values) if field.enum_type else ()
        default: Any
        if schema.is_repeated(field):
            default = ()
        elif field.enum_type:
            default = field_value(field, field.default_value) if field.has_default_value else None
        else:
            default = kind(field.default_value)
        params[field.name] = Param(field.name, kind, default, schema.is_repeated(field), choices)
    return params


def field_value(field: Any, value: Any) -> Any:
    """A message field's value as a kernel gets it: lists as tuples, enums as names."""
    if not isinstance(value, int | float | str | bytes):
        return tuple(field_value(field, item) for item in value)
    return field.enum_type.values_by_number[value].name if field.enum_type else value


def _from_annotation(reference: Callable[..., Any], argument: inspect.Parameter) -> Param:
    hint, default = argument.annotation, argument.default
    if isinstance(hint, str):
        hint = typing.get_type_hints(reference)[argument.name]
    if isinstance(default, list):
        default = tuple(default)
    if hint is REQUIRED:
        item = type(default[0]) if isinstance(default, tuple) and default else int
        hint = types.GenericAlias(tuple, item) if isinstance(default, tuple) else type(default)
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
