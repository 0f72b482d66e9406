"""Protobuf text to a Node."""

import re

from google.protobuf import text_format

from opcase import schema
from opcase.case import bulk, scan
from opcase.case.syntax_errors import explained
from opcase.errors import CaseError
from opcase.schema import Message

# What protobuf's Python parser refuses and a case may hold: a sign that stands apart from its
# number, which is valid text format, and MLU-OPS' op_type from when it was a string.
_RESPELT = re.compile(
    rf"""\bop_type[ \t]*:[ \t]*["'](?P<op_type>\w*)["']"""
    rf"|-(?<![\w.+-]-)(?=[\s#])(?P<gap>{scan.GAP})(?=[\w.])"
    rf"|{scan.COMMENT_OR_STRING}"
)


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
        raise explained(error, text) from None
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
