"""One report from the journals of several shards."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from opcase.errors import UsageError, counted
from opcase.records import Result, Test, split_name
from opcase.report.console import Style, console_for
from opcase.report.gtest_files import Report
from opcase.report.journal import STATE_FOLDER, Journal
from opcase.report.outputs import Output
from opcase.report.tally import Tally


def merge_journals(paths: Sequence[str], outputs: Sequence[Output], style: Style) -> int:
    """Returns the exit status that one run of all the tests would have had."""
    with ExitStack() as stack:
        journals = [
            stack.enter_context(closing(Journal.for_reading(file))) for file in _files(paths)
        ]
        latest = {r.name: (journal, at) for journal in journals for at, r in journal.entries()}
        names = sorted(latest, key=split_name)

        def results() -> Iterator[Result]:
            return (latest[name][0].result_at(latest[name][1]) for name in names)

        console, tally, seconds = console_for(replace(style, brief=True)), Tally(), 0.0
        stack.callback(console.close)
        console.begin([Test("", "", "", "", alias=name) for name in names], [])
        for result in results():
            tally.add(result)
            console.result(result, tally)
            seconds += result.seconds
        headers = [journal.header for journal in journals]
        started = min(header.get("started", time.time()) for header in headers)
        for output in outputs:
            output.write(
                Report(results, started, seconds, compat=any(h.get("compat") for h in headers))
            )
        problems = list(_gaps(journals))
        console.style = style
        console.end(tally, seconds, 0)
    for problem in problems:
        console.note(f"Incomplete: {problem}.")
    return tally.exit_status() or int(bool(problems))


def _gaps(journals: Sequence[Journal]) -> Iterator[str]:
    """A merged report must not look whole when a shard was killed or is absent."""
    shards = {tuple(journal.header.get("shard", (0, 1))) for journal in journals}
    for total in {total for _, total in shards}:
        yield from (
            f"shard {i} of {total} has no journal" for i in range(total) if (i, total) not in shards
        )
    for journal in journals:
        missing = journal.header.get("tests", 0) - len(
            {result.name for _, result in journal.entries()}
        )
        if missing > 0:
            yield f"{journal.name} lacks {counted(missing, 'result')}; --resume continues its run"


def _files(paths: Sequence[str]) -> list[Path]:
    if paths:
        files = [
            f for p in map(Path, paths) for f in (sorted(p.rglob("*.jsonl")) if p.is_dir() else [p])
        ]
    else:
        # The last run, with its sibling shards.
        files = sorted(STATE_FOLDER.glob("*.jsonl"), key=lambda file: file.stat().st_mtime)[-1:]
        if files and "-shard-" in (name := files[0].name):
            files = sorted(
                STATE_FOLDER.glob(f"{name.partition('-')[0]}-shard-*-of-{name.rpartition('-')[2]}")
            )
    if not files:
        raise UsageError(f"there is no journal in {', '.join(paths) or STATE_FOLDER}")
    return files
