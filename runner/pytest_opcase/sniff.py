"""Telling a case from other protobuf files, such as a Caffe net or a TensorFlow graph."""

import re
from io import BufferedReader
from pathlib import Path

from opcase.case import scan
from opcase.files import decode

_HEAD_BYTES = 1 << 18
# Outside a case folder, an op_name is looked for this far into a file.
_MOST_BYTES = 1 << 26
_AT_TOP = re.compile(r"^(op_?name\b|sweep\s*\{\s*name|expect_error\b)", re.MULTILINE)
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_TENSOR = re.compile(r"\bid\s*:\s*[\"'][^{}]*\bshape\b.{0,400}?\b(DTYPE|LAYOUT)_[A-Z]", re.DOTALL)
# Field numbers in a Node.
_OP_NAME = 5
_INPUT = 6
_FIRST_ADDITION = 2_000_000


def looks_like_case(path: Path) -> bool:
    """True for a broken case too, which must fail rather than vanish."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as stream:
            if path.suffix.lower() == ".pb":
                return _has_node_fields(stream)
            head = stream.read(_HEAD_BYTES)
            if _names_op(text := decode(head)) or _TENSOR.search(text):
                return True
            return len(head) == _HEAD_BYTES and _names_op(decode(head + stream.read(_MOST_BYTES)))
    except (OSError, EOFError):
        return False


def is_blank(path: Path) -> bool:
    """Whether the file shows nothing of what it is: it is empty, unreadable or not fetched."""
    if not path.is_file():
        return True
    try:
        with path.open("rb") as stream:
            text = decode(stream.read(_HEAD_BYTES))
    except OSError:
        return True
    return text.startswith(_LFS_POINTER) or not re.search(r"^[ \t]*[^#\s]", text, re.MULTILINE)


def _names_op(text: str) -> bool:
    return bool(_AT_TOP.search(text) or ("op_name" in text and scan.op_name(text, deepest=64)))


def _has_node_fields(stream: BufferedReader) -> bool:
    """Whether a name in op_name's place is followed by tensors, or by one of our additions."""
    named = False
    while stream.peek(1):
        number, wire_type = divmod(_varint(stream), 8)
        if named and (number >= _FIRST_ADDITION or (number, wire_type) == (_INPUT, 2)):
            return True
        if wire_type not in (0, 1, 2, 5):
            return False
        value = _varint(stream) if wire_type in (0, 2) else 0
        length = {0: 0, 1: 8, 2: value, 5: 4}[wire_type]
        if (number, wire_type) == (_OP_NAME, 2) and length < 256:
            named = stream.read(length).decode(errors="replace").isidentifier()
        elif number < _OP_NAME and length > 256:
            return False
        else:
            stream.seek(min(length, 1 << 40), 1)
    return named


def _varint(stream: BufferedReader) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise EOFError
