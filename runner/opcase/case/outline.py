"""A forgiving view of protobuf text: where its fields are, even if it does not parse."""

import re
from collections import Counter
from collections.abc import Iterator

Path = tuple[str | int, ...]

# A group under a possessive quantifier must be atomic: before Python 3.11.5, a plain one keeps
# what its last, failed repeat had matched.
COMMENT_OR_STRING = r"""\#[^\n]*|"(?>[^"\\\n]|\\.)*+"|'(?>[^'\\\n]|\\.)*+'"""
_TOKEN = re.compile(rf"{COMMENT_OR_STRING}|[\w.+-]+|\S")
_WORD = re.compile(r"""["'](.*)["']""")


def fields(text: str) -> Iterator[tuple[Path, int, str]]:
    """Each field's path, as in ("input", 2, "id", 0), its offset and its value's first token."""
    path: Path = ()
    counts: Counter[str] = Counter()
    outer: list[tuple[Path, Counter[str], str, bool]] = []
    name, start, in_list, wants_value = "", 0, False, False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] == "#" or token in ":,;":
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


def line_of(text: str, wanted: Path) -> int:
    """The line of a field, or else of the nearest field around it."""
    offset, matched = 0, 0
    for path, start, _ in fields(text):
        shared = min(len(path), len(wanted))
        if shared > matched and len(path) <= len(wanted) + 1 and path[:shared] == wanted[:shared]:
            offset, matched = start, shared
            if matched == len(wanted):
                break
    return line_at(text, offset)


def op_name(text: str, deepest: int) -> str:
    for path, _, token in fields(text):
        if path == ("op_name", 0):
            return word[1] if (word := _WORD.fullmatch(token)) else ""
        if len(path) > 2 * deepest:
            break
    return ""


def too_deep(text: str, deepest: int) -> int:
    """The line on which the nesting passes a limit, or 0."""
    if text.count("{") + text.count("<") > deepest:
        for path, start, token in fields(text):
            if token in "{<" and len(path) > 2 * deepest:
                return line_at(text, start)
    return 0
