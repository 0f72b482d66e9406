"""Finding fields in protobuf text without parsing it, which also works where it does not parse."""

import re
from collections import Counter
from collections.abc import Iterator

# Where a field is in a Node: names and indices by turns, as in ("input", 2, "shape").
FieldPath = tuple[str | int, ...]

# A group under a possessive quantifier must be atomic: before Python 3.11.5, a plain one keeps
# what its last, failed repeat had matched.
STRING = r""""(?>[^"\\\n]|\\.)*+"|'(?>[^'\\\n]|\\.)*+'"""
COMMENT_OR_STRING = rf"\#[^\n]*|{STRING}"
# What may stand between two tokens.
GAP = r"(?>\s|\#[^\n]*)*+"

# Adjacent strings are one value, and so are a sign and its number.
_TOKEN = re.compile(rf"\#[^\n]*|(?:{STRING})(?>{GAP}(?:{STRING}))*+|(?:-{GAP})?[\w.+-]+|\S")
_PIECE = re.compile(COMMENT_OR_STRING)


def _fields(text: str) -> Iterator[tuple[FieldPath, int, str]]:
    """Each field's path, as in ("input", 2, "id", 0), its offset and its value's first token."""
    path: FieldPath = ()
    counts: Counter[str] = Counter()
    outer: list[tuple[FieldPath, Counter[str], str, bool]] = []
    name, start, in_list, wants_value = "", 0, False, False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] in "#:,;":
            continue
        if token in "[]":
            in_list, wants_value = token == "[", False
        elif token in "}>":
            if outer:
                path, counts, name, in_list = outer.pop()
            wants_value = False
        elif wants_value or in_list or token in "{<":
            entry = (*path, name, counts[name])
            yield entry, match.start() if in_list else start, token
            counts[name] += 1
            wants_value = False
            if token in "{<":
                outer.append((path, counts, name, in_list))
                path, counts, in_list = entry, Counter(), False
        elif token[0] not in "\"'":
            name, start, wants_value = token, match.start(), True


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


class FieldLines:
    """The line of every field of a text, found in one pass."""

    def __init__(self, text: str, deepest: int) -> None:
        self._lines: dict[FieldPath, int] = {}
        line, counted_to = 1, 0
        for path, start, _ in _fields(text):
            if len(path) > 2 * (deepest + 1):
                break
            line += text.count("\n", counted_to, start)
            counted_to = start
            self._lines.setdefault(path[:-1], line)
            if not str(path[-2]).startswith("value_"):  # there may be millions of those
                self._lines[path] = line

    def of(self, path: FieldPath) -> int:
        """The line of a field, or else of the nearest field around it."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)


def op_name(text: str, deepest: int) -> str:
    """As it is written, escapes included; empty if there is none."""
    for path, _, token in _fields(text):
        if path == ("op_name", 0):
            return "".join(piece[1:-1] for piece in _PIECE.findall(token) if piece[0] != "#")
        if len(path) > 2 * deepest:
            break
    return ""


def too_deep(text: str, deepest: int) -> int:
    """The line on which the nesting passes a limit, or 0."""
    if text.count("{") + text.count("<") > deepest:
        for path, start, token in _fields(text):
            if token in "{<" and len(path) > 2 * deepest:
                return line_at(text, start)
    return 0
