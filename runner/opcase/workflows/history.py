"""A run's journal and record of failures: what earlier runs left, and what this one adds."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opcase.errors import UsageError
from opcase.harness import queries
from opcase.records import Result, Test
from opcase.report.failures import Failures
from opcase.report.journal import STATE_FOLDER, Entry, Journal
from opcase.schedule.executor import Executor
from opcase.workflows.request import Request


class Resumed(NamedTuple):
    """What --resume kept: each result's offset in the journal, by its test's index."""

    offsets: dict[int, int]
    # A file that was loaded in the middle of the earlier run, and whose change left nothing.
    changed_file: str = ""


class History:
    """Serves --failed and --resume, and writes down enough for `opcase report` to find any gap."""

    def __init__(self, request: Request, tests: Sequence[Test]) -> None:
        """`tests` are those of all the shards."""
        self._request, self._division = request, _division(request, tests)
        self._failures = Failures(request.journal)
        path = _journal_path(request)
        if request.only_failed and not (self._failures or (path.exists() and path.stat().st_size)):
            raise UsageError(f"--failed: there is no earlier run in {path}")
        self.journal = Journal.for_run(path, required=bool(request.journal) or request.resume)
        self._earlier: dict[str, Entry] = {}
        if request.only_failed or request.resume:
            self._earlier = self.journal.entries()
            # The journal may come from another machine, without the record of its failures.
            for test in tests:
                if (entry := self._earlier.get(test.name)) and entry.status == "failed":
                    self._failures.add(test)

    def has_failed(self, test: Test) -> bool:
        return test in self._failures

    def start(self, test_count: int, started: float, iteration: int) -> None:
        """Empty the journal of all but the failures of this run's earlier iterations."""
        header, failed = self._header(test_count, started), []
        if iteration:
            entries = self.journal.entries().values()
            failed = [entry.offset for entry in entries if entry.status == "failed"]
            # A worker lists a file only once, however many iterations it serves.
            header |= {"iteration": iteration, "loaded": sorted(self.journal.loaded)}
        self.journal.restart(header, failed)

    def resume(self, tests: Sequence[Test], started: float, executor: Executor) -> Resumed:
        """Empty the journal of all but the results that still hold."""
        loaded = sorted(self.journal.loaded)
        if changed := executor.ask(queries.changed_files, loaded):
            self.start(len(tests), started, 0)
            return Resumed({}, changed[0])
        candidates = {
            index: entry
            for index, test in enumerate(tests)
            if (entry := self._earlier.get(test.name))
            and entry.fingerprint
            and os.path.normpath(entry.file) == os.path.normpath(test.file)
        }
        current = executor.ask(queries.fingerprints, [tests[index] for index in candidates])
        kept = {
            index: entry.offset
            for (index, entry), fingerprint in zip(candidates.items(), current, strict=True)
            if fingerprint == entry.fingerprint
        }
        header = self._header(len(tests), started)
        if kept:
            header["loaded"] = loaded
        offsets = self.journal.restart(header, list(kept.values()))
        return Resumed(dict(zip(kept, offsets, strict=True)))

    def add(self, test: Test, result: Result) -> int:
        """Returns the result's offset in the journal."""
        self._failures.update(test, result)
        return self.journal.add(result)

    def close(self) -> None:
        self.journal.close()

    def _header(self, test_count: int, started: float) -> dict[str, Any]:
        options, chosen = self._request.options, self._request.selection
        return {
            "started": started,
            "tests": test_count,
            "shard": (chosen.shard_index, chosen.total_shards),
            "division": self._division,
            "compat": options.compat,
            "folder": os.getcwd(),
            "device": ",".join(options.devices) or options.device,
        }


def _journal_path(request: Request) -> Path:
    chosen, name = request.selection, request.task
    if chosen.total_shards > 1:
        name += f"-shard-{chosen.shard_index}-of-{chosen.total_shards}"
    return Path(request.journal or STATE_FOLDER / f"{name}.jsonl")


def _division(request: Request, tests: Sequence[Test]) -> str:
    """A digest of the tests that the shards divide, which `opcase report` compares."""
    if request.selection.total_shards == 1:
        return ""
    rules = (request.task, request.only_failed, request.selection.also_run_disabled)
    digest = hashlib.blake2b(ascii(rules).encode(), digest_size=8)
    for test in tests:
        digest.update(ascii((test.suite, test.case, test.backend)).encode())
    return digest.hexdigest()
