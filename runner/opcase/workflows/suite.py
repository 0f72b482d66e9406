"""Running many tests: select them, run them, and record each as it ends."""

import hashlib
import itertools
import os
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from opcase.errors import UsageError, counted
from opcase.options import Options
from opcase.records import Census, Result, Test
from opcase.report import gtest_files
from opcase.report.console import Style, list_tests
from opcase.report.display import console_for
from opcase.report.failures import Failures
from opcase.report.gtest_files import DISABLED, Report
from opcase.report.journal import STATE_FOLDER, Entry, Journal
from opcase.report.outputs import Output
from opcase.report.tally import Tally
from opcase.schedule.executor import Executor, Schedule, start
from opcase.workflows import selection
from opcase.workflows.rerun import RerunCommands
from opcase.workflows.selection import MOST_SEED, Selection

INTERRUPTED = 130
_MOST_LISTED_OPS = 5


@dataclass(frozen=True)
class Request:
    """Everything that a command asks of a run."""

    task: str
    # Ops for the task "guard", case files for the others.
    targets: Sequence[str]
    options: Options
    schedule: Schedule = field(default_factory=Schedule)
    selection: Selection = field(default_factory=Selection)
    style: Style = field(default_factory=Style)
    outputs: Sequence[Output] = ()
    list_only: bool = False
    repeat: int = 1
    fail_fast: bool = False
    # gtest's flags that make an empty run a failure.
    empty_fails: bool = False
    journal: str = ""
    resume: bool = False
    only_failed: bool = False
    # Sees each result before it is recorded, and may change it.
    review: Callable[[Test, Result], None] = lambda test, result: None


def run_suite(request: Request) -> int:
    """Returns the exit status."""
    with start(request.options, request.schedule) as executor:
        tests = executor.ask("tests", request.targets, request.task)
        files = () if request.task == "guard" else request.targets
        commands = RerunCommands(request.options, request.schedule.timeout, files, tests)
        tests = _selected(tests, request)
        if request.list_only:
            list_tests(tests)
            for output in request.outputs:
                if output.kind != "html":
                    output.write_pieces(gtest_files.listing(tests, output.kind))
            return 0
        path = _journal_path(request)
        failures = Failures(request.journal)
        if request.only_failed and not (failures or (path.exists() and path.stat().st_size)):
            raise UsageError(f"--failed: there is no earlier run in {path}")
        needs_journal = bool(request.journal) or request.resume
        with closing(Journal.for_run(path, required=needs_journal)) as journal:
            return _Run(request, executor, journal, failures, tests, commands).iterate()


def _selected(tests: list[Test], request: Request) -> list[Test]:
    chosen = request.selection
    if chosen.files_per_op:
        tests = selection.sample_files(tests, chosen.files_per_op, chosen.seed)
    if request.options.compat and request.task == "run":
        tests = selection.with_upstream_names(tests)
    if chosen.filter != "*":
        matches = selection.matcher(chosen.filter)
        tests = [test for test in tests if matches(test.name)]
    return tests


def _journal_path(request: Request) -> Path:
    chosen, name = request.selection, request.task
    if chosen.total_shards > 1:
        name += f"-shard-{chosen.shard_index}-of-{chosen.total_shards}"
    return Path(request.journal or STATE_FOLDER / f"{name}.jsonl")


def _listing(tests: Sequence[Test], request: Request) -> str:
    """A digest of the tests that the shards divide, which `opcase report` compares."""
    if request.selection.total_shards == 1:
        return ""
    rules = (request.task, request.only_failed, request.selection.also_run_disabled)
    digest = hashlib.blake2b(ascii(rules).encode(), digest_size=8)
    for test in tests:
        digest.update(ascii((test.suite, test.case, test.backend)).encode())
    return digest.hexdigest()


class _Run:
    """This shard's tests, run once or repeatedly."""

    def __init__(
        self,
        request: Request,
        executor: Executor,
        journal: Journal,
        failures: Failures,
        tests: list[Test],
        commands: RerunCommands,
    ) -> None:
        self.request, self.executor, self.journal = request, executor, journal
        self.console = console_for(request.style)
        self.census: Census = executor.ask("census")
        self.failures, self.commands = failures, commands
        self.listing = _listing(tests, request)
        self.tests, self.disabled = selection.this_shard(tests, request.selection)
        self.earlier = journal.standing() if request.only_failed or request.resume else {}
        for test in tests:
            if (entry := self._earlier_result(test)) and entry.status == "failed":
                failures.inherit(test)
        if request.only_failed:
            self.tests = [test for test in self.tests if test in failures]

    def _earlier_result(self, test: Test) -> Entry | None:
        return self.earlier.get(test.name) if self.earlier else None

    def iterate(self) -> int:
        request, statuses = self.request, set()
        for iteration in range(request.repeat) if request.repeat >= 0 else itertools.count():
            if request.repeat != 1:
                self.console.write(f"\nRepeating all tests (iteration {iteration + 1}) . . .\n")
            statuses.add(self._once(iteration))
            if INTERRUPTED in statuses:
                break
        status = next((code for code in (INTERRUPTED, 3, 1, 0) if code in statuses), 5)
        return 1 if request.empty_fails and not self.tests and status in (0, 5) else status

    def _once(self, iteration: int) -> int:
        request, chosen = self.request, self.request.selection
        seed = (chosen.seed - 1 + iteration) % MOST_SEED + 1 if chosen.shuffle else None
        tests = self.tests if seed is None else selection.shuffled(self.tests, seed)
        self._opening_notes(seed)
        self.tally, started = Tally(), time.time()
        self.offsets = array("q", [-1]) * len(tests)
        if request.resume and not iteration:
            self._resume(tests, started)
        else:
            self._restart(iteration, started)
        waiting = array("q", (index for index, offset in enumerate(self.offsets) if offset < 0))
        interrupted = False
        try:
            self.console.begin([tests[index] for index in waiting], self.disabled)
            self._run(tests, waiting)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            self.console.close()
        seconds = time.time() - started
        report = Report(
            lambda: self._results(tests), started, seconds, seed, request.options.compat
        )
        try:
            for output in request.outputs:
                self._numbered(output, iteration).write(report)
        finally:
            self.console.end(self.tally, seconds, len(self.disabled))
            self._closing_notes(len(tests) - self.tally.total if interrupted else None)
        if interrupted:
            return INTERRUPTED
        return self.tally.exit_status(may_be_empty=chosen.total_shards > 1)

    def _header(self, started: float, **more: object) -> dict[str, object]:
        options, chosen = self.request.options, self.request.selection
        return {
            "started": started,
            "tests": len(self.tests),
            "shard": (chosen.shard_index, chosen.total_shards),
            "listing": self.listing,
            "compat": options.compat,
            "folder": os.getcwd(),
            "device": options.device,
            **more,
        }

    def _restart(self, iteration: int, started: float) -> None:
        """Empty the journal of all but the failures of this run's earlier iterations."""
        entries = self.journal.standing().values() if iteration else ()
        failed = [entry.offset for entry in entries if entry.status == "failed"]
        # A worker lists a file only once, however many iterations it serves.
        loaded = sorted(self.journal.loaded) if iteration else []
        self.journal.restart(self._header(started, iteration=iteration, loaded=loaded), failed)

    def _resume(self, tests: Sequence[Test], started: float) -> None:
        """Keep the results of an earlier run for which nothing has changed, and no others."""
        known = {
            index: entry
            for index, test in enumerate(tests)
            if (entry := self._earlier_result(test))
            and entry.fingerprint
            and os.path.normpath(entry.file) == os.path.normpath(test.file)
        }
        loaded = sorted(self.journal.loaded)
        current = self.executor.ask("fingerprints", [tests[index] for index in known], loaded)
        kept = {
            index: entry.offset
            for (index, entry), fingerprint in zip(known.items(), current, strict=True)
            if fingerprint == entry.fingerprint
        }
        header = self._header(started, loaded=loaded if kept else [])
        offsets = self.journal.restart(header, list(kept.values()))
        for index, offset in zip(kept, offsets, strict=True):
            self.offsets[index] = offset
            self.tally.add(self.journal.result_at(offset))
        self.console.note(f"Note: Resuming, with {counted(len(kept), 'result')} kept.")

    def _run(self, tests: Sequence[Test], waiting: Sequence[int]) -> None:
        queue = [tests[index] for index in waiting]
        announces, has_stopped = self.executor.is_serial, False
        if announces and queue:
            self.console.start(queue[0].name)
        with closing(self.executor.run(queue)) as results:
            for position, result in results:
                self.request.review(queue[position], result)
                if result.status == "failed":
                    result.extras["rerun"] = self.commands.command(queue[position])
                self.failures.update(queue[position], result)
                self._record(waiting[position], result)
                if self.request.fail_fast and result.status == "failed":
                    has_stopped = True
                    break
                if announces and position + 1 < len(queue):
                    self.console.start(queue[position + 1].name)
        for index in waiting:
            if self.offsets[index] < 0:
                result = Result.of(tests[index], "skipped", "", "an earlier test failed")
                if not has_stopped:
                    result.fail("internal", "the test was sent to run, and no result came back")
                self._record(index, result)

    def _record(self, index: int, result: Result) -> None:
        self.offsets[index] = self.journal.add(result)
        self.tally.add(result)
        self.console.result(result, self.tally)

    def _results(self, tests: Sequence[Test]) -> Iterator[Result]:
        disabled = {
            suite: [Result.of(test, "skipped", DISABLED) for test in group]
            for suite, group in itertools.groupby(self.disabled, lambda test: test.suite)
        }
        for test, offset in zip(tests, self.offsets, strict=True):
            yield from disabled.pop(test.suite, ())
            if offset >= 0:
                yield self.journal.result_at(offset)
        yield from itertools.chain.from_iterable(disabled.values())

    def _numbered(self, output: Output, iteration: int) -> Output:
        """mluop_gtest keeps a report for each iteration, where gtest overwrites it."""
        if not self.request.options.compat or self.request.repeat == 1:
            return output
        stem, dot, rest = output.path.name.partition(".")
        return output._replace(path=output.path.with_name(f"{stem}_{iteration}{dot}{rest}"))

    def _opening_notes(self, seed: int | None) -> None:
        chosen, notes = self.request.selection, []
        if chosen.filter != "*":
            notes.append(f"Google Test filter = {chosen.filter}")
        if chosen.total_shards > 1:
            notes.append(f"This is test shard {chosen.shard_index + 1} of {chosen.total_shards}.")
        if seed is not None:
            notes.append(f"Randomizing tests' orders with a seed of {seed} .")
        if not self.request.style.brief:
            for note in notes:
                self.console.note(f"Note: {note}")

    def _closing_notes(self, not_run: int | None) -> None:
        census, chosen, note = self.census, self.request.selection, self.console.note
        if census.deselected:
            note(
                f"Note: {counted(census.deselected, 'test')} deselected, "
                "by tag or for an op that the backend lacks."
            )
        if census.dropped:
            note(f"Note: {counted(census.dropped, 'sweep point')} dropped as invalid for the op.")
        if self.tally.warned:
            note(f"Note: {counted(self.tally.warned, 'test')} with warnings.")
        if self.tally.failed and self.request.style.brief:  # where gtest's last line is PASSED
            note(f"Note: {counted(len(self.tally.failed), 'test')} failed.")
        if not_run is not None:
            note(f"Interrupted, with {counted(not_run, 'test')} not run; --resume continues.")
        elif not self.tests and chosen.filter != "*" and chosen.total_shards == 1:
            note(f'WARNING: filter "{chosen.filter}" did not match any test; no tests were run')
        elif self.tally.exit_status(may_be_empty=chosen.total_shards > 1) == 5:
            note(f"No test ran: {self._why_none_ran()}.")

    def _why_none_ran(self) -> str:
        if self.tests:
            return "none compared anything" if self.tally.passed else "all were skipped"
        lacking, backends = sorted(self.census.without_kernel), " or ".join(self.census.backends)
        if not lacking or self.request.task != "run":
            return "none was found"
        if len(lacking) > _MOST_LISTED_OPS:
            return f"no case is of an op that {backends} has; `opcase new OP` writes one"
        return f"{backends} has no kernel for {' or '.join(lacking)}; see --plugin and --library"
