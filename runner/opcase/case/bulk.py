"""The fast path for long runs of values in text.

Each run is cut out and a marker, spanning the same lines, takes its place. protobuf parses the
rest, and the runs are then read in bulk. Only plainly written values are cut, and `restore`
declines whenever the result might differ from protobuf's own.
"""

import re
from functools import cache

import numpy as np

from opcase.case.nodes import all_tensors
from opcase.case.scan import COMMENT_OR_STRING, GAP
from opcase.schema import Message

# A field's name, and the text of its entries.
Run = tuple[str, str]

MARKER = "opcase-run-"
# The wire type of a packed list.
_LENGTH_DELIMITED = 2
# Below these, cutting saves no time.
_SHORTEST_RUN = 16
_SHORTEST_TEXT = 1024
# The repeated groups are atomic for the reason that scan.STRING gives.
_INTEGER = r"(?:0|-?[1-9][0-9]*+)"
_VALUES = {
    "value_f": r"(?:-?+(?:0|[1-9][0-9]*+)(?>\.[0-9]*+)?+(?>[eE][-+]?[0-9]++)?+|-?inf|nan)",
    "value_h": r'"[0-9a-fA-FxX]*+"',
    **dict.fromkeys(("value_i", "value_l", "value_ui", "value_ul"), _INTEGER),
}
# Every branch starts with a literal, which lets the search skip other text several times faster.
_START = re.compile(rf"{COMMENT_OR_STRING}|v(?<![^\s{{<,;]v)alue_(?:[fhil]|u[il]):|\"|'")
_STRING_FOLLOWS = re.compile(rf"""{GAP}["']""")


@cache
def _run_pattern(field: str) -> re.Pattern[str]:
    value, blank, more = _VALUES[field], r"[ \t\n]", f"{{{_SHORTEST_RUN},}}+"
    entry = rf"{field}: *+{value}(?={blank})"
    listed = rf"{field}: *+\[{blank}*+{value}(?>,{blank}*+{value}){more}{blank}*+\]"
    return re.compile(rf"{entry}(?>{blank}++{entry}){more}|{listed}")


def cut_runs(text: str) -> tuple[str, list[Run]]:
    """The text with markers in the place of its runs, and those runs."""
    pieces: list[str] = []
    runs: list[Run] = []
    kept = position = 0
    if len(text) < _SHORTEST_TEXT or MARKER in text:
        return text, runs
    while start := _START.search(text, position):
        position = start.end()
        if start[0] in "\"'":  # an open string: protobuf alone knows where it ends
            return text, []
        field = start[0][:-1]
        run = _run_pattern(field).match(text, start.start()) if field in _VALUES else None
        if run is None:
            continue
        position = run.end()
        if not _STRING_FOLLOWS.match(text, position):  # which would be part of the last value
            lines = "\n" * run[0].count("\n")
            pieces += text[kept : run.start()], f'value_h:{lines}["{MARKER}{len(runs)}"]'
            runs.append((field, run[0]))
            kept = position
    return "".join([*pieces, text[kept:]]), runs


def restore(node: Message, runs: list[Run]) -> bool:
    """Put the runs back. False means that the text must be parsed whole instead."""
    restored = 0
    for tensor in all_tensors(node):
        if not any(entry.startswith(MARKER) for entry in tensor.value_h):
            continue
        if not all(entry.startswith(MARKER) for entry in tensor.value_h):
            return False
        try:
            own = [runs[int(entry.removeprefix(MARKER))] for entry in tensor.value_h]
            tensor.ClearField("value_h")
            if any(len(getattr(tensor, field)) for field, _ in own):
                return False
            for field, run in own:
                _append(tensor, field, run)
        except (ValueError, IndexError, TypeError):
            return False
        restored += len(own)
    return restored == len(runs)


def _append(tensor: Message, field: str, run: str) -> None:
    if field == "value_h":
        tensor.value_h.extend(run.split('"')[1::2])
        return
    numbers = run.replace(f"{field}:", "").strip(" []").replace(",", " ")
    if field == "value_f":
        with np.errstate(over="ignore"):
            extend_floats(tensor, np.fromstring(numbers, sep=" ").astype("<f4").tobytes())
    else:
        getattr(tensor, field).extend(map(int, numbers.split()))


def extend_floats(tensor: Message, packed: bytes) -> None:
    """Append to value_f through the wire format, which is far quicker than a list."""
    number = tensor.DESCRIPTOR.fields_by_name["value_f"].number
    header, length = bytearray([number << 3 | _LENGTH_DELIMITED]), len(packed)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    tensor.MergeFromString(bytes(header) + bytes([length]) + packed)
