"""One report from the journals of several shards."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from opcase.errors import UsageError, counted
from opcase.records import Result, split_name
from opcase.report.console import Style
from opcase.report.dialects import dialect_for
from opcase.report.display import console_for
from opcase.report.gtest_files import Report
from opcase.report.journal import STATE_FOLDER, Entry, Journal
from opcase.report.outputs import Output
from opcase.report.tally import FAILED, PASSED, Tally
from opcase.workflows.notes import grouped_failures


def merge_journals(paths: Sequence[str], outputs: Sequence[Output], style: Style) -> int:
    """Returns the exit status that one run of all the tests would have had."""
    with ExitStack() as stack:
        journals = [
            stack.enter_context(closing(Journal.for_reading(file))) for file in _files(paths)
        ]
        contents = {journal: journal.entries() for journal in journals}
        merged = _merged(contents)

        def results() -> Iterator[Result]:
            return (journal.result_at(entry.offset) for journal, entry in merged)

        console, tally, seconds = console_for(replace(style, brief=True)), Tally(), 0.0
        stack.callback(console.close)
        console.begin([entry for _, entry in merged], [])
        for result in results():
            tally.add(result)
            console.result(result, tally)
            seconds += result.seconds
        headers = [journal.header for journal in journals]
        started = min(header.get("started", time.time()) for header in headers)
        dialect = dialect_for(any(header.get("compat") for header in headers))
        for output in outputs:
            output.write(Report(results, started, seconds, dialect))
        console.style = style
        console.end(tally, seconds, 0)
        console.notes(grouped_failures(tally, results))
    problems = [*_missing_shards(journals), *_missing_results(contents)]
    console.notes(f"Incomplete: {problem}." for problem in problems)
    status = tally.exit_status()
    return FAILED if problems and status == PASSED else status


def _merged(contents: dict[Journal, dict[str, Entry]]) -> list[tuple[Journal, Entry]]:
    """One result for each test. Only a later pass of the very same test replaces a failure."""
    chosen: dict[tuple[str, str, str], tuple[Journal, Entry]] = {}
    for journal in sorted(contents, key=lambda journal: journal.header.get("started", 0)):
        folder = journal.header.get("folder") or os.path.dirname(os.path.abspath(journal.name))
        for name, entry in contents[journal].items():
            file = os.path.normpath(os.path.join(folder, entry.file))
            test = (name, file, journal.header.get("device", "cpu"))
            if test not in chosen or entry.status != "skipped":
                chosen[test] = (journal, entry)
    # Of two tests with one name the failure comes last, for readers that keep one for each name.
    return sorted(
        chosen.values(), key=lambda each: (split_name(each[1].name), each[1].status == "failed")
    )


def _missing_shards(journals: Sequence[Journal]) -> Iterator[str]:
    """Shards make a whole only if they divided the same list of tests."""
    runs: dict[tuple[int, str], dict[int, Journal]] = defaultdict(dict)
    present = set()
    for journal in journals:
        index, total = journal.header.get("shard", (0, 1))
        present.add((index, total))
        runs[total, journal.header.get("division", "")][index] = journal
    for (total, _), shards in runs.items():
        for index in sorted(set(range(total)) - shards.keys()):
            problem = f"shard {index} of {total} has no journal"
            if (index, total) in present:
                problem += f" from the same list of tests as {shards[min(shards)].name}"
            yield problem


def _missing_results(contents: dict[Journal, dict[str, Entry]]) -> Iterator[str]:
    for journal, entries in contents.items():
        if not journal.header:
            yield f"{journal.name} is empty"
        elif (missing := journal.header.get("tests", 0) - len(entries)) > 0:
            yield f"{journal.name} lacks {counted(missing, 'result')}; --resume continues its run"


def _files(paths: Sequence[str]) -> list[Path]:
    if not paths:
        return _last_run()
    files = []
    for path in map(Path, paths):
        found = sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"there is no journal in {path}")
        files += found
    return files


def _last_run() -> list[Path]:
    """The latest journal, with its sibling shards."""
    files = STATE_FOLDER.glob("*.jsonl")
    latest = max(files, key=lambda file: file.stat().st_mtime, default=None)
    if latest is None:
        raise UsageError(f"there is no journal in {STATE_FOLDER}")
    task, is_shard, rest = latest.name.partition("-shard-")
    if not is_shard:
        return [latest]
    return sorted(STATE_FOLDER.glob(f"{task}-shard-*-of-{rest.rpartition('-')[2]}"))
