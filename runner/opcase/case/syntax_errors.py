"""Protobuf's parse errors, reworded to say what to type."""

import re
from collections.abc import Iterator

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from opcase import schema
from opcase.case import scan
from opcase.errors import CaseError, suggestion

_CONFLICT = re.compile(r"^(<{7}|>{7}) ", re.MULTILINE)
_LINE_HINTS = {
    r"^\s*(//|/\*)|\s//": "comments start with #",
    "[\u2018\u2019\u201c\u201d]": "use straight quotes",
    r"^\s*\w+\s*=": "a field's name is followed by a colon",
    r"^version https://git-lfs": "this is a Git LFS pointer; fetch the file itself",
    "[\u200b-\u200d\ufeff]": "the line has an invisible character",
}
# A field's name, and the start of its value up to the place of an error.
_FIELD_BEFORE = re.compile(r"(\w+)\s*:\s*(\[?[^:{}]*)$")
_VALUE = re.compile(r"""\[[^][{}]{0,60}\]|"[^"]{0,60}"|[\w.+-]{1,60}""")
# So much of a line is looked at, since one may hold a whole tensor.
_REACH = 1000


def explained(error: text_format.ParseError, text: str) -> CaseError:
    if conflict := _CONFLICT.search(text):
        line = scan.line_at(text, conflict.start())
        return CaseError("the file has an unresolved merge conflict", line=line)
    lines = text.split("\n")
    line = error.GetLine() or len(lines)
    source = lines[min(line, len(lines)) - 1]
    cause = re.sub(r"^\d+:\d+ : ", "", str(error)).replace(f"'{source}': ", "")
    hints = [hint for pattern, hint in _LINE_HINTS.items() if re.search(pattern, source[:_REACH])]
    if about_name := _about_a_name(cause):
        cause = about_name
    elif not hints:
        column = max((error.GetColumn() or 1) - 1, 0)
        before, after = source[max(column - _REACH, 0) : column], source[column : column + _REACH]
        cause = _about_a_value(cause, before, after) or cause
    return CaseError("; ".join([cause[:1000].rstrip("."), *hints]), line=line)


def _about_a_name(cause: str) -> str:
    pool = schema.node_class().DESCRIPTOR.file.pool
    if found := re.match(r'Message type "([\w.]+)" has no field named "(.*)"', cause):
        message, name = pool.FindMessageTypeByName(found[1]), found[2]
        return f"{message.name} has no field {name}{_field_meant(message, name)}"
    if found := re.match(r'Enum type "([\w.]+)" has no value named (.*)\.', cause):
        enum, name = pool.FindEnumTypeByName(found[1]), found[2].strip("\"'")
        hint = suggestion(name, enum.values_by_name)
        if name != found[2]:
            hint = f"; such a value takes no quotes{hint}"
        return f"{enum.name} has no value {found[2]}{hint}"
    if cause.startswith('Expected "}"'):
        return "the file ends inside a block: a closing brace is missing"
    return ""


def _field_meant(message: Descriptor, name: str) -> str:
    if name[:1].isdigit():
        return "; several values go in square brackets, as in [4, 8]"
    blocks = {field.name: field.message_type for field in message.fields if field.message_type}
    homes = [home for home, block in blocks.items() if name in block.fields_by_name]
    hint = suggestion(name, message.fields_by_name)
    if 0 < len(homes) <= 2 and not hint.endswith("?"):
        return "; write " + " or ".join(f"{home} {{ {name}: ... }}" for home in homes)
    return hint


def _about_a_value(cause: str, before: str, after: str) -> str:
    """`before` and `after` are the line on either side of the error."""
    if not (found := _FIELD_BEFORE.search(before)):
        return ""
    name, written = found[1], _VALUE.match(found[2] + after)
    value = written[0] if written else "..."
    if cause.startswith('Expected "{"'):
        blocks = (field.message_type for field in _fields_named(name) if field.message_type)
        if (block := next(blocks, None)) is None or not block.fields:
            return ""
        if name == "shape":
            return f"shape takes a block in braces; write shape {{ dims: {value} }}"
        return f"{name} takes a block in braces, with {', '.join(block.fields_by_name)}"
    if cause.startswith("Expected string") and value[0].isalnum():
        return f'{name} takes a string in quotes; write {name}: "{value}"'
    if cause.startswith("Couldn't parse") and after.startswith("("):
        return f"{cause}; several values go in square brackets, as in {name}: [4, 8]"
    if cause.startswith("Couldn't parse integer"):
        return f"{cause}; {name} takes whole numbers, without quotes"
    return ""


def _fields_named(name: str) -> Iterator[FieldDescriptor]:
    """In the whole schema, the outermost first."""
    messages = [schema.node_class().DESCRIPTOR]
    for message in messages:
        for field in message.fields:
            if field.name == name:
                yield field
            if field.message_type and field.message_type not in messages:
                messages.append(field.message_type)
