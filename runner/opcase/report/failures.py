"""The tests that have failed and not passed since, for --failed.

Each is an empty file, so that no kill and no second run can lose or tear the record.
"""

import hashlib
import os
from contextlib import suppress

from opcase.records import Result, Test, stem_of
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

    def inherit(self, test: Test) -> None:
        """Take over a failure from a journal, which may come from another machine."""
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
        """A name gains folders when other files share its stem, so only its end counts here."""
        stem = stem_of(test.file)
        point = test.case.split(stem, 1)[-1] if stem else test.case
        file = test.file and os.path.relpath(test.file)
        identity = (self._journal, test.task, test.suite, file, point, test.backend)
        return hashlib.blake2b(ascii(identity).encode(), digest_size=12).hexdigest()
