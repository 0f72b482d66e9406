"""A run's summary in Markdown, for the page of a CI job."""

import re
from collections.abc import Iterator

from opcase.errors import counted
from opcase.report.groups import Group, failure_groups
from opcase.report.gtest_files import DISABLED, Report
from opcase.report.tally import Tally
from opcase.report.text import duration, failure_text, safe, where_to_look

# CI systems cut or refuse a summary of about a megabyte.
_MOST_GROUPS = 50
_MOST_CHARACTERS = 4000
_STATUSES = ("failed", "passed", "skipped")


def markdown_report(report: Report) -> Iterator[str]:
    tally = Tally()
    for result in report.results():
        if result.cause != DISABLED:
            tally.add(result)
    totals = f"{len(tally.failed)} failed, {tally.passed} passed, {len(tally.skipped)} skipped"
    yield f"## opcase: {totals}\n\n"
    yield f"In {duration(report.seconds)}. {counted(tally.warned, 'test')} with warnings.\n\n"
    groups = failure_groups(report.results) if tally.failed else []
    yield from map(_section, groups[:_MOST_GROUPS])
    if len(groups) > _MOST_GROUPS:
        yield f"And {counted(len(groups) - _MOST_GROUPS, 'more kind')} of failure.\n\n"
    yield f"| op | backend | {' | '.join(_STATUSES)} |\n|---|---|--:|--:|--:|\n"
    for op, backend in dict.fromkeys(key[:2] for key in tally.counts):
        counts = (str(tally.counts[op, backend, status]) for status in _STATUSES)
        yield f"| {' | '.join([_as_text(op), _as_text(backend), *counts])} |\n"


def _section(group: Group) -> str:
    first = group.first
    lines = [safe(first.name), failure_text(first)[:_MOST_CHARACTERS], *where_to_look(first)]
    example = "\n".join(lines)
    fence = "```" + max(re.findall("`+", example), key=len, default="")
    heading = _as_text(f"{group.kernel}: {group.describe()}")
    return f"### {heading}\n\n{fence}text\n{example}\n{fence}\n\n"


def _as_text(words: str) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    return re.sub(r"[\\`*\[\]<>|&~#$@!]|\b_|_\b", r"\\\g<0>", " ".join(safe(words).split()))
