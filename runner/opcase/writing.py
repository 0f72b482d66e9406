"""Writing files: whole or not at all, and never over something else of the user's."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from opcase.errors import UsageError

# A file's kind shows within this many bytes of its start.
_HEAD_BYTES = 1024
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


class Kind(NamedTuple):
    """A kind of output, and how to recognise an earlier one."""

    # Such as "a baseline".
    words: str
    # A regular expression that the start of such a file matches. None if no file does.
    start: bytes | None


# Nothing tells a case that opcase wrote from one that a person has edited since.
CASE = Kind("a case", None)
# For --force, and for files that opcase has just made or looked at.
ANYTHING = Kind("a file", rb"")


def case_kind(force: bool) -> Kind:
    return ANYTHING if force else CASE


def check_replaceable(path: str | Path, kind: Kind) -> None:
    """Raises UsageError unless the path is new or empty, or holds an earlier output of the kind."""
    path = Path(path)
    try:
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if is_stream(path) or not path.exists():
            return
        with path.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError as error:
        raise cannot_write(path, error) from None
    if head and kind.start is None:
        raise UsageError(f"{path} exists; give --force to replace it")
    if head and kind.start and not re.match(kind.start, head, re.DOTALL):
        raise UsageError(
            f"{path} exists and is not {kind.words}, so it is not replaced; name another file"
        )


def check_writable(path: str | Path, kind: Kind) -> None:
    """Fail now rather than after a long run."""
    path = Path(path)
    check_replaceable(path, kind)
    if is_stream(path):
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _partial_beside(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise cannot_write(path, error) from None


@contextmanager
def replacing(path: str | Path, kind: Kind) -> Iterator[IO[bytes]]:
    """A stream that becomes `path` only once it is complete."""
    path = Path(path)
    check_replaceable(path, kind)
    try:
        if is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = _partial_beside(target)
        try:
            with partial.open("wb") as stream:
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def write_bytes(path: str | Path, content: bytes, kind: Kind) -> None:
    with replacing(path, kind) as stream:
        stream.write(content)


def write_all(files: Mapping[Path, bytes], kind: Kind) -> None:
    """Nothing is written unless every file may be."""
    for path in files:
        check_replaceable(path, kind)
    for path, content in files.items():
        write_bytes(path, content, kind)


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or an open descriptor, which is added to and not replaced."""
    return str(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file())


def cannot_write(path: str | Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror or error}")


def _partial_beside(path: Path) -> Path:
    return path.with_name(f".{os.urandom(6).hex()}.partial")
