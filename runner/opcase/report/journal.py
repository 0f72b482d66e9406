"""A run's results on disk, one JSON object a line, written as each test ends.

The first line is a header with the format's version. Of two lines for one test the later holds,
except that a failure in one iteration of a repeated run outlasts a pass in the next.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import IO, Any, NamedTuple

from opcase.errors import UsageError
from opcase.records import Result, Status
from opcase.writing import Kind, cannot_write, check_replaceable

FORMAT_VERSION = 1
STATE_FOLDER = Path(".opcase")
_MOST_IN_MEMORY = 1 << 24
# A finding is kept as the cause and the message that it gave. A process is of no later use.
_FIELDS = {field.name for field in fields(Result)} - {"finding", "process"}
# The others are left out where they are empty.
_REQUIRED = {"name", "op", "backend", "file", "status"}
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_FIRST_BYTES = b'{"opcase_journal"'
# A kill may have torn the header anywhere.
_JOURNAL = Kind("a journal", rb'\W*opcase_journal"|\{("[opcase_journl]*)?\Z')


class Entry(NamedTuple):
    """Where a result is in its journal, and enough of it to decide whether it counts."""

    offset: int
    name: str
    file: str
    backend: str
    status: Status
    fingerprint: str
    code: str


# A test's name and its file. Two runs may give one name to the tests of two files.
Key = tuple[str, str]


def key_of(name: str, file: str) -> Key:
    return name, file and os.path.normpath(file)


def make_state_folder() -> None:
    STATE_FOLDER.mkdir(exist_ok=True)
    if not (STATE_FOLDER / ".gitignore").exists():
        (STATE_FOLDER / ".gitignore").write_text("*\n")


def note_journal_elsewhere(path: Path, task: str) -> None:
    """So that a plain `opcase report` does not take an older run for the last one."""
    link = STATE_FOLDER / f"{task}-elsewhere.jsonl"
    if STATE_FOLDER.is_dir() and path.resolve().parent != STATE_FOLDER.resolve():
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(path.absolute())


class Journal:
    """Results are found again by their offsets, so that a run need not keep them in memory."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self.name = stream, name
        self.header: dict[str, Any] = {}
        # Each of the tests' dependencies with its digest, as `entries` last found them.
        self.loaded: set[tuple[str, str]] = set()

    @classmethod
    def for_reading(cls, path: str | Path) -> "Journal":
        try:
            return cls(open(path, "rb"), str(path))
        except OSError as error:
            raise UsageError(f"cannot read the journal {path}: {error.strerror}") from None

    @classmethod
    def for_run(cls, path: Path, *, required: bool) -> "Journal":
        """Unless it is required, one that is in use or read-only gives way to a private one."""
        check_replaceable(path, _JOURNAL)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.parent == STATE_FOLDER:
                make_state_folder()
            stream = path.open("a+b", buffering=0)
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            stream.close()
            if required:
                raise UsageError(f"the journal {path} is in use by another run") from None
        except OSError as error:
            if required:
                raise cannot_write(path, error) from None
        else:
            return cls(stream, str(path))
        return cls(tempfile.TemporaryFile("a+b", buffering=0), "a temporary journal")

    def results(self) -> Iterator[tuple[int, Result]]:
        """Each result and its offset. A line that a kill tore is passed over."""
        with open(self._stream.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            first = lines.readline()
            offset = len(first)
            if first:
                self._read_header(first)
            for line in lines:
                try:
                    result = _result(line)
                except (ValueError, TypeError, AttributeError):
                    pass
                else:
                    yield offset, result
                offset += len(line)

    def read_header(self) -> dict[str, Any]:
        """Raises UsageError for a file that is not a journal."""
        next(self.results(), None)
        return self.header

    def entries(self) -> dict[Key, Entry]:
        """The result that holds for each test."""
        found: dict[Key, Entry] = {}
        self.loaded = set()
        for offset, result in self.results():
            self.loaded.update(result.loaded.items())
            key = key_of(result.name, result.file)
            has_failed = key in found and found[key].status == "failed"
            if has_failed and self.header.get("iteration"):
                continue
            facts = (result.backend, result.status, result.fingerprint, result.code)
            found[key] = Entry(offset, result.name, result.file, *facts)
        self.loaded.update(map(tuple, self.header.get("loaded", ())))
        return found

    def _read_header(self, line: bytes) -> None:
        try:
            self.header = json.loads(line)
            version = int(self.header["opcase_journal"])
        except (ValueError, KeyError, TypeError):
            if _FIRST_BYTES.startswith(line[: len(_FIRST_BYTES)]) and not line.endswith(b"\n"):
                return  # a kill tore it
            raise UsageError(f"{self.name} is not a journal") from None
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.name} has format {version}; this opcase reads {FORMAT_VERSION}"
            )

    def restart(self, header: dict[str, Any], kept: Sequence[int] = ()) -> list[int]:
        """Drop every result but those at the `kept` offsets. Returns their new offsets.

        The kept ones lose their lists of dependencies, so the header must have those that hold.
        The header comes first, so a kill on the way leaves a journal that is seen to lack results.
        """
        self.read_header()
        self.header = {"opcase_journal": FORMAT_VERSION, **header}
        with tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) as lines:
            for offset in kept:
                written = json.loads(self._line_at(offset))
                written.pop("loaded", None)
                lines.write(_line(written))
            lines.seek(0)
            self._stream.truncate(0)
            self._append(_line(self.header))
            return [self._append(line) for line in lines]

    def add(self, result: Result) -> int:
        written = {
            field: value
            for field, value in vars(result).items()
            if field in _REQUIRED or (value and field in _FIELDS)
        }
        return self._append(_line(written))

    def _append(self, line: bytes) -> int:
        try:
            offset, written = self._stream.seek(0, os.SEEK_END), 0
            while written < len(line):
                written += self._stream.write(line[written:])
        except OSError as error:
            raise cannot_write(self.name, error) from None
        return offset

    def result_at(self, offset: int) -> Result:
        return _result(self._line_at(offset))

    def _line_at(self, offset: int) -> bytes:
        size = 1024
        while True:
            line = os.pread(self._stream.fileno(), size, offset).partition(b"\n")[0]
            if len(line) < size:
                return line
            size *= 8

    def close(self) -> None:
        self._stream.close()


def _line(entry: dict[str, Any]) -> bytes:
    return _ENCODER.encode(entry).encode() + b"\n"


def _result(line: bytes) -> Result:
    return Result(**{key: value for key, value in json.loads(line).items() if key in _FIELDS})
