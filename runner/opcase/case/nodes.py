"""What can be done with a parsed Node without knowing its op."""

from collections.abc import Iterator

from google.protobuf import unknown_fields

from opcase import schema
from opcase.case.scan import FieldPath
from opcase.schema import Message

# A tensor's sources of data. The first that is present wins.
_INLINE_FIELDS = ("value_h", "value_f", "value_i", "value_l", "value_ui", "value_ul")
_OTHER_SOURCES = ("path", "random_data")
_TENSOR_LISTS = ("input", "output")
_GROWING_LISTS = ("param", "size", "sweep", "where", "setting")


def data_field(tensor: Message) -> str:
    """The field that a tensor's data comes from; empty if it has none."""
    for name in _INLINE_FIELDS:
        if len(getattr(tensor, name)):
            return name
    return next(filter(tensor.HasField, _OTHER_SOURCES), "")


def all_tensors(node: Message) -> Iterator[Message]:
    """The inputs and outputs of a Node and of its variants."""
    for each in (node, *node.variant):
        yield from each.input
        yield from each.output


def overlaid(base: Message, overlay: Message) -> Message:
    """Tensors are matched by id; the lists of a case grow; all else is replaced."""
    node = type(base)()
    node.CopyFrom(base)
    for field, value in overlay.ListFields():
        if field.name in _TENSOR_LISTS:
            listed = getattr(node, field.name)
            inherited = {tensor.id: tensor for tensor in listed}
            for tensor in value:
                _overlay_tensor(inherited.get(tensor.id) or listed.add(), tensor)
        elif field.name in _GROWING_LISTS:
            getattr(node, field.name).extend(value)
        else:
            _replace(node, field, value)
    return node


def path_in_overlay(base: Message, overlay: Message, at: FieldPath) -> FieldPath | None:
    """Where a field of `overlaid(base, overlay)` is in the overlay; None if it is the base's."""
    if len(at) < 2 or not isinstance(at[1], int):
        return at
    name, index, rest = str(at[0]), at[1], at[2:]
    inherited = getattr(base, name)
    if name not in _TENSOR_LISTS:
        return None if index < len(inherited) else (name, index - len(inherited), *rest)
    base_ids = [tensor.id for tensor in inherited]
    own_ids = [tensor.id for tensor in getattr(overlay, name)]
    merged_ids = base_ids + [each for each in own_ids if each not in base_ids]
    if index < len(merged_ids) and merged_ids[index] in own_ids:
        return (name, own_ids.index(merged_ids[index]), *rest)
    return None


def _overlay_tensor(tensor: Message, change: Message) -> None:
    if data_field(change):
        for name in (*_INLINE_FIELDS, *_OTHER_SOURCES, "key"):
            tensor.ClearField(name)
    if change.HasField("shape"):
        tensor.ClearField("shape")
    for field, value in change.ListFields():
        _replace(tensor, field, value)


def _replace(target: Message, field: Message, value: Message) -> None:
    if schema.is_repeated(field):
        target.ClearField(field.name)
        getattr(target, field.name).extend(value)
    elif field.message_type:
        getattr(target, field.name).SetInParent()
        for inner, inner_value in value.ListFields():
            _replace(getattr(target, field.name), inner, inner_value)
    else:
        setattr(target, field.name, value)


def unknown_numbers(root: Message, prefix: str = "") -> list[tuple[str, bool]]:
    """Each binary field that the schema lacks, and whether only its enum value is unknown."""
    known = root.DESCRIPTOR.fields_by_number
    found = []
    unknowns: Message = unknown_fields.UnknownFieldSet(root)
    for unknown in unknowns:
        field = known.get(unknown.field_number)
        name = f"{field.name} = {unknown.data!r}" if field else f"field {unknown.field_number}"
        found.append((prefix + name, field is not None and field.name != "op_type"))
    for field, value in root.ListFields():
        if field.message_type:
            for item in value if schema.is_repeated(field) else [value]:
                found += unknown_numbers(item, f"{prefix}{field.name}.")
    return found
