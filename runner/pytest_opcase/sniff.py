"""Telling a case from other protobuf files, such as a Caffe net or a TensorFlow graph."""

import re
from io import BufferedReader
from pathlib import Path

from opcase.case import outline
from opcase.files import decode

_HEAD_BYTES = 1 << 18
_TENSOR = re.compile(r"\bid\s*:\s*[\"'][^{}]*\bshape\b.{0,400}?\b(DTYPE|LAYOUT)_[A-Z]", re.DOTALL)
_OP_NAME, _INPUT, _FIRST_ADDITION = 5, 6, 2_000_000


def looks_like_case(path: Path) -> bool:
    """True for a broken case too, which must fail rather than vanish."""
    try:
        with path.open("rb") as stream:
            if path.suffix.lower() == ".pb":
                return _has_node_fields(stream)
            text = decode(stream.read(_HEAD_BYTES))
    except (OSError, EOFError):
        return False
    at_top = ("op_name" in text and outline.op_name(text, deepest=64)) or re.search(
        r"^(op_?name\b|sweep\s*\{\s*name|expect_error\b)", text, re.MULTILINE
    )
    return bool(at_top or _TENSOR.search(text))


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
