"""When coverage.py measures the runner, it measures the workers too, into the same data."""

import atexit
import os
import sys
import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "relative_files")


class Measurement(NamedTuple):
    """What one worker is to measure, and the file that it leaves the data in."""

    options: dict[str, Any]
    file: str

    def start(self) -> None:
        """In the worker."""
        if _current():  # coverage.py's own way with subprocesses is switched on
            return
        import coverage

        measuring = coverage.Coverage(data_file=self.file, config_file=False)
        for name, value in self.options.items():
            measuring.set_option(f"run:{name}", value)
        # A worker may well run none of the measured code.
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        measuring.set_option("run:disable_warnings", quiet)
        measuring.start()
        atexit.register(measuring.save)
        atexit.register(measuring.stop)

    def collect(self) -> None:
        """In the runner, once the worker has ended. One that was killed has left nothing."""
        import coverage

        with suppress(FileNotFoundError, coverage.CoverageException):
            if os.path.getsize(self.file) and (ours := _current()):
                theirs = coverage.CoverageData(self.file)
                theirs.read()
                ours.get_data().update(theirs)
        with suppress(FileNotFoundError):
            os.unlink(self.file)


def measurement_for_worker() -> Measurement | None:
    if not (ours := _current()):
        return None
    descriptor, file = tempfile.mkstemp(prefix="opcase-coverage-")
    os.close(descriptor)
    return Measurement({name: ours.get_option(f"run:{name}") for name in _OPTIONS}, file)


def _current() -> Any:
    measuring = getattr(sys.modules.get("coverage"), "Coverage", None)
    return measuring and measuring.current()
