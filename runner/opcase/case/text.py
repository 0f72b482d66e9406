"""Protobuf text to a Node, with errors that a person can act on."""

import re

from google.protobuf import text_format

from opcase import schema
from opcase.case import bulk, outline
from opcase.errors import CaseError, suggestion
from opcase.schema import Message

# MLU-OPS' op_type was a string before it became an enum. Nothing reads it.
_QUOTED_OP_TYPE = re.compile(
    rf"""\bop_type[ \t]*:[ \t]*["'](\w*)["']|{outline.COMMENT_OR_STRING}"""
)
_CONFLICT = re.compile(r"^(<{7}|>{7}) ", re.MULTILINE)
_HINTS = {
    r"^\s*(//|/\*)|\s//": "comments start with #",
    "[\u2018\u2019\u201c\u201d]": "use straight quotes",
    r"^\s*\w+\s*=": "a field's name is followed by a colon",
    r"^version https://git-lfs": "this is a Git LFS pointer; fetch the file itself",
    "[\u200b-\u200d\ufeff]": "the line has an invisible character",
}


def parse_text(text: str, deepest: int) -> Message:
    reduced, runs = bulk.cut_runs(text)
    if line := outline.too_deep(reduced, deepest):
        raise CaseError(f"nesting passes the limit of {deepest} (--max-depth)", line=line)
    try:
        node = _parse(reduced)
    except CaseError as error:
        if not runs or not ("value_h" in str(error) or bulk.MARKER in str(error)):
            raise
    else:
        if not runs or bulk.restore(node, runs):
            return node
    return _parse(text)


def _parse(text: str) -> Message:
    if "op_type" in text:
        text = _QUOTED_OP_TYPE.sub(_unquoted, text)
    try:
        return text_format.Parse(text, schema.node_class()())
    except text_format.ParseError as error:
        raise _explained(error, text) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise CaseError(f"not protobuf text: {error}") from None


def _unquoted(match: re.Match[str]) -> str:
    if match[1] is None:
        return match[0]
    known = match[1].upper() in schema.enum("OpType").values_by_name
    return f"op_type: {match[1].upper()}" if known else ""


def _explained(error: text_format.ParseError, text: str) -> CaseError:
    if conflict := _CONFLICT.search(text):
        line = outline.line_at(text, conflict.start())
        return CaseError("the file has an unresolved merge conflict", line=line)
    lines = text.split("\n")
    line = error.GetLine() or len(lines)
    source = lines[min(line, len(lines)) - 1]
    cause = re.sub(r"^\d+:\d+ : ", "", str(error)).replace(f"'{source}': ", "")
    pool = schema.node_class().DESCRIPTOR.file.pool
    if found := re.match(r'Message type "([\w.]+)" has no field named "(.*)"', cause):
        message = pool.FindMessageTypeByName(found[1])
        hint = suggestion(found[2], message.fields_by_name)
        cause = f"{message.name} has no field {found[2]}{hint}"
    elif found := re.match(r'Enum type "([\w.]+)" has no value named (.*)\.', cause):
        enum = pool.FindEnumTypeByName(found[1])
        cause = f"{enum.name} has no value {found[2]}{suggestion(found[2], enum.values_by_name)}"
    elif cause.startswith('Expected "}"'):
        cause = "the file ends inside a block: a closing brace is missing"
    hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, source[:1000])]
    return CaseError("; ".join([cause[:500].rstrip("."), *hints]), line=line)
