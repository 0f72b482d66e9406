"""Reading text as people save it, and writing files whole or not at all."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from opcase.errors import UsageError

# Those of case files.
SUFFIXES = (".prototxt", ".pbtxt", ".txtpb", ".textproto", ".pb")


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


def cannot_write(path: str | Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror or error}")


@contextmanager
def replacing(path: str | Path, *, overwrite: bool = True) -> Iterator[IO[bytes]]:
    """A stream that becomes `path` only once it is complete."""
    path = Path(path)
    if not overwrite:
        refuse_existing(path)
    try:
        if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout
            with path.open("wb") as stream:
                yield stream
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{os.urandom(6).hex()}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def write_bytes(path: str | Path, content: bytes, *, overwrite: bool = True) -> None:
    with replacing(path, overwrite=overwrite) as stream:
        stream.write(content)


def refuse_existing(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} exists; give --force to replace it")


def check_writable(path: str | Path) -> None:
    """Fail now rather than after a long run."""
    path = Path(path)
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        return
    probe = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise cannot_write(path, error) from None
