"""The console for a person: a progress bar on long runs, and a closing table."""

from collections.abc import Sequence

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from opcase.records import Result
from opcase.report.console import Console, Named, Style
from opcase.report.tally import Tally
from opcase.report.text import safe

# A run of more tests than this gets a progress bar in place of a line for each.
_LONG_RUN = 40
_MOST_REASONS = 10
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


class Terminal(Console):
    """A console that keeps a long run to its failures and a progress bar."""

    def __init__(self, style: Style) -> None:
        super().__init__(style)
        self._rich = rich.console.Console(
            color_system="auto" if style.color else None, highlight=False
        )
        self._progress: Progress | None = None
        self._is_long = False

    @property
    def quiet(self) -> bool:
        return self.style.brief or self._is_long

    def write(self, text: str) -> None:
        if self._progress:
            self._rich.print(Text.from_ansi(text), soft_wrap=True)
        else:
            super().write(text)

    def progress(self, line: str) -> None:
        self.write(f"  ... {safe(line)}")

    def begin(self, tests: Sequence[Named], disabled: Sequence[Named]) -> None:
        self._is_long = len(tests) > _LONG_RUN and not self.style.verbose
        super().begin(tests, disabled)
        if self._is_long:
            columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
            self._progress = Progress(
                *columns,
                TimeRemainingColumn(),
                TextColumn("left"),
                console=self._rich,
                transient=True,
            )
            self._task = self._progress.add_task("", total=len(tests))
            self._progress.start()

    def result(self, result: Result, tally: Tally) -> None:
        super().result(result, tally)
        if self._progress:
            counts = (
                f"{tally.passed} passed, {len(tally.failed)} failed, {len(tally.skipped)} skipped"
            )
            self._progress.update(self._task, completed=tally.total, description=counts)

    def end(self, tally: Tally, seconds: float, disabled: int) -> None:
        self.close()
        if tally.total and not self.style.brief:
            self._rich.print(_table(tally))
            for reason, count in tally.skip_reasons.most_common(_MOST_REASONS):
                self.write(f"{count:6} skipped: {safe(reason)}")
            if (more := len(tally.skip_reasons) - _MOST_REASONS) > 0:
                self.write(f"       and {more} more reasons")
        super().end(tally, seconds, disabled)

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def _table(tally: Tally) -> Table:
    ops = sorted({op for op, _, status in tally.counts if status != "skipped"})
    backends = list(dict.fromkeys(backend for _, backend, _ in tally.counts))
    table = Table("op", *(backend or "result" for backend in backends))
    for op in ops:
        table.add_row(Text(op), *(_cell(tally, op, backend) for backend in backends))
    return table


def _cell(tally: Tally, op: str, backend: str) -> Text:
    return Text(", ").join(
        Text(f"{count} {status}", style)
        for status, style in _STYLES.items()
        if (count := tally.counts[op, backend, status])
    )
