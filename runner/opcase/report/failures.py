"""The tests that have failed and not passed since, for --failed.

Each is an empty file, so that no kill and no second run can lose or tear the record.
"""

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from opcase.records import Result, Test, as_name, stem_of
from opcase.report.journal import STATE_FOLDER, make_state_folder


class Failures:
    """The failures that are on record. Runs that name a journal have a record for that journal."""

    def __init__(self, journal: str) -> None:
        self._journal = journal and os.path.abspath(journal)
        self._folder = STATE_FOLDER.absolute() / "failed"
        self._earlier: set[str] = set()
        self._in_this_run: set[str] = set()
        with suppress(OSError):
            self._earlier.update(os.listdir(self._folder))

    def __bool__(self) -> bool:
        return bool(self._earlier)

    def __contains__(self, test: Test) -> bool:
        return bool(self._earlier) and self._key(test) in self._earlier

    def add(self, test: Test) -> None:
        """Put a failure of an earlier run on record."""
        self._earlier.add(self._write(test))

    def update(self, test: Test, result: Result) -> None:
        if result.status == "failed":
            self._in_this_run.add(self._write(test))
        elif result.status == "passed" and test in self:
            key = self._key(test)
            # A pass in one iteration does not make up for a failure in another.
            if key not in self._in_this_run:
                with suppress(OSError):
                    (self._folder / key).unlink()

    def _write(self, test: Test) -> str:
        key = self._key(test)
        with suppress(OSError):  # a run in a read-only folder goes on without a record
            if not self._folder.is_dir():
                make_state_folder()
                self._folder.mkdir(exist_ok=True)
            (self._folder / key).touch()
        return key

    def _key(self, test: Test) -> str:
        """The same whichever other files are in the run."""
        file, beginnings = _place(test.file)
        case = f"{test.case}_"
        point = case.removeprefix(next(filter(case.startswith, beginnings), ""))
        if test.is_derived:  # it counts as of whichever of the op's cases comes first
            file, point = "", case
        identity = (self._journal, test.task, test.suite, file, point, test.backend)
        return hashlib.blake2b(ascii(identity).encode(), digest_size=12).hexdigest()


@lru_cache(maxsize=16)
def _place(file: str) -> tuple[str, list[str]]:
    """A file's path from here, and all that its tests' names may begin with, longest first.

    A name gains folders, or the suffix, when another file of the run has the same stem.
    """
    if not file:
        return "", []
    beginnings, folders = [], ""
    for folder in Path(file).absolute().parents:
        beginnings += [f"{folders}{stem_of(file)}_", f"{folders}{as_name(Path(file).name)}_"]
        folders = f"{as_name(folder.name)}_{folders}"
    return os.path.relpath(file), beginnings[::-1]
