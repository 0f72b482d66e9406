"""An op's parameter message in the case schema, read as parameters."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from opcase import schema
from opcase.errors import DeclarationError
from opcase.ops.params import Param

# The other types are integers.
_KINDS: dict[int, type] = {
    FieldDescriptor.CPPTYPE_FLOAT: float,
    FieldDescriptor.CPPTYPE_DOUBLE: float,
    FieldDescriptor.CPPTYPE_BOOL: bool,
    FieldDescriptor.CPPTYPE_ENUM: str,
    FieldDescriptor.CPPTYPE_STRING: str,
}


def usual_message(op_name: str) -> str | None:
    """The field of Node that is named after an op, if there is one."""
    name = f"{op_name}_param"
    return name if name in schema.node_class().DESCRIPTOR.fields_by_name else None


def message_fields(message: str) -> list[Param]:
    block = schema.node_class().DESCRIPTOR.fields_by_name.get(message)
    if block is None or block.message_type is None:
        raise DeclarationError(f"the schema has no parameter message {message}; see --proto")
    return [_param(field) for field in block.message_type.fields if field.message_type is None]


def _param(field: Any) -> Param:
    kind = _KINDS.get(field.cpp_type, int)
    choices = tuple(value.name for value in field.enum_type.values) if field.enum_type else ()
    if schema.is_repeated(field):
        return Param(field.name, kind, (), is_list=True, choices=choices)
    if not field.enum_type:
        return Param(field.name, kind, kind(field.default_value))
    default = field_value(field, field.default_value) if field.has_default_value else None
    return Param(field.name, kind, default, choices=choices)


def field_value(field: Any, value: Any) -> Any:
    """A message field's value as a kernel gets it: lists as tuples, enums as names."""
    if not isinstance(value, int | float | str | bytes):
        return tuple(field_value(field, item) for item in value)
    return field.enum_type.values_by_number[value].name if field.enum_type else value
