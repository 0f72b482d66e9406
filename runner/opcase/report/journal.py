"""A run's results on disk, one JSON object a line, written as each test ends.

The first line is a header with the format's version. Of two lines for one test, the later holds.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import IO, Any

from opcase.errors import UsageError
from opcase.files import cannot_write
from opcase.records import Result

FORMAT_VERSION = 1
STATE_FOLDER = Path(".opcase")
# A finding is kept as the cause and the message that it gave.
_FIELDS = {field.name for field in fields(Result)} - {"finding"}


class Journal:
    """Results are found again by their offsets, so that a run need not keep them in memory."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self.name = stream, name
        self.header: dict[str, Any] = {}

    @classmethod
    def for_reading(cls, path: str | Path) -> "Journal":
        try:
            return cls(open(path, "rb"), str(path))
        except OSError as error:
            raise UsageError(f"cannot read the journal {path}: {error.strerror}") from None

    @classmethod
    def for_run(cls, path: Path, *, required: bool) -> "Journal":
        """Unless it is required, one that is in use or read-only gives way to a private one."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.parent == STATE_FOLDER and not (STATE_FOLDER / ".gitignore").exists():
                (STATE_FOLDER / ".gitignore").write_text("*\n")
            stream = path.open("a+b", buffering=0)
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if required:
                raise UsageError(f"the journal {path} is in use by another run") from None
        except OSError as error:
            if required:
                raise cannot_write(path, error) from None
        else:
            return cls(stream, str(path))
        return cls(tempfile.TemporaryFile("a+b", buffering=0), "a temporary journal")

    def entries(self) -> Iterator[tuple[int, Result]]:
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

    def _read_header(self, line: bytes) -> None:
        try:
            self.header = json.loads(line)
            version = int(self.header["opcase_journal"])
        except (ValueError, KeyError, TypeError):
            if b'{"opcase_journal"'.startswith(line[:17]) and not line.endswith(b"\n"):
                return
            raise UsageError(f"{self.name} is not a journal") from None
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.name} has format {version}; this opcase reads {FORMAT_VERSION}"
            )

    def restart(self, header: dict[str, Any]) -> None:
        next(self.entries(), None)  # refuses to empty a file that is not a journal
        self._stream.truncate(0)
        self.header = {"opcase_journal": FORMAT_VERSION, **header}
        self._append(self.header)

    def continue_after_kill(self) -> None:
        size = os.fstat(self._stream.fileno()).st_size
        if os.pread(self._stream.fileno(), 1, size - 1) != b"\n":
            self._stream.write(b"\n")

    def add(self, result: Result) -> int:
        required = ("name", "op", "backend", "file", "status")
        kept = {k: v for k, v in vars(result).items() if k in _FIELDS}
        return self._append({k: v for k, v in kept.items() if v or k in required})

    def _append(self, entry: dict[str, Any]) -> int:
        line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
        try:
            offset, written = self._stream.seek(0, os.SEEK_END), 0
            while written < len(line):
                written += self._stream.write(line[written:])
        except OSError as error:
            raise cannot_write(self.name, error) from None
        return offset

    def result_at(self, offset: int) -> Result:
        size = 1024
        while (
            b"\n" not in (data := os.pread(self._stream.fileno(), size, offset))
            and len(data) == size
        ):
            size *= 8
        return _result(data.partition(b"\n")[0])

    def close(self) -> None:
        self._stream.close()


def _result(line: bytes) -> Result:
    return Result(**{key: value for key, value in json.loads(line).items() if key in _FIELDS})
