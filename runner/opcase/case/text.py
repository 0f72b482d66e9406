"""Protobuf text to a Node, with errors that a person can act on."""

import re

from google.protobuf import text_format

from opcase import schema
from opcase.case import bulk, scan
from opcase.errors import CaseError, suggestion
from opcase.schema import Message

# What protobuf's Python parser refuses and a case may hold: a sign that stands apart from its
# number, which is valid text format, and MLU-OPS' op_type from when it was a string.
_RESPELT = re.compile(
    rf"""\bop_type[ \t]*:[ \t]*["'](?P<op_type>\w*)["']"""
    rf"|-(?<![\w.+-]-)(?=[\s#])(?P<gap>{scan.GAP})(?=[\w.])"
    rf"|{scan.COMMENT_OR_STRING}"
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
    if line := scan.too_deep(reduced, deepest):
        raise CaseError(f"nesting passes the limit of {deepest} (--max-depth)", line=line)
    if not runs:
        return _parse(text)
    try:
        node = _parse(reduced)
    except CaseError as error:
        # A marker in the wrong place must not show in the message.
        if "value_h" in str(error) or bulk.MARKER in str(error):
            return _parse(text)
        raise
    return node if bulk.restore(node, runs) else _parse(text)


def _parse(text: str) -> Message:
    text = _RESPELT.sub(_respelt, text)
    try:
        return text_format.Parse(text, schema.node_class()())
    except text_format.ParseError as error:
        raise _explained(error, text) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise CaseError(f"not protobuf text: {error}") from None


def _respelt(match: re.Match[str]) -> str:
    """Every token stays on its line."""
    if match["gap"] is not None:
        return f"{match['gap']}-"
    if match["op_type"] is None:
        return match[0]
    name = match["op_type"].upper()
    return f"op_type: {name}" if name in schema.enum("OpType").values_by_name else ""


def _explained(error: text_format.ParseError, text: str) -> CaseError:
    if conflict := _CONFLICT.search(text):
        line = scan.line_at(text, conflict.start())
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
