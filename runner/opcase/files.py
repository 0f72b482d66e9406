"""Reading text as people save it."""

import io
import json
import os
from pathlib import Path

from opcase.errors import UsageError

# Those of case files.
SUFFIXES = (".prototxt", ".pbtxt", ".txtpb", ".textproto", ".pb")


def check_suffix(path: str | Path) -> None:
    if not os.fspath(path).lower().endswith(SUFFIXES):
        raise UsageError(f"{path} is not a case file, which ends in {', '.join(SUFFIXES)}")


def decode(raw: bytes) -> str:
    """UTF-8, -16 or -32, with any line ends. Other bytes survive as they do in file names."""
    encoding = json.detect_encoding(raw)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return io.TextIOWrapper(io.BytesIO(raw), encoding, errors).read().removesuffix("\x1a")


def read_text(path: str | Path, what: str) -> str:
    try:
        return decode(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None


def read_lines(path: str | Path, what: str) -> list[str]:
    """The entries of a file that has one a line, without blank lines, comments and quotes."""
    lines = (as_argument(line.strip()) for line in read_text(path, what).split("\n"))
    return [_unquoted(line) for line in lines if line and not line.startswith("#")]


def _unquoted(line: str) -> str:
    is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
    return line[1:-1] if is_quoted else line


def as_argument(text: str) -> str:
    """As it would arrive on the command line, so that it names the same file in any locale."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def as_path(written: str) -> Path:
    """A path that a file names, which may have been saved on Windows."""
    return Path(as_argument(written).replace("\\", "/"))
