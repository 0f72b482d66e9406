"""What a command asks of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opcase.commands.selection import Selection
from opcase.options import Options
from opcase.records import Result, Test
from opcase.report.console import Style
from opcase.report.dialects import Dialect, dialect_for
from opcase.report.outputs import Output
from opcase.schedule.executor import Schedule


@dataclass(frozen=True)
class Request:
    """The command's flags, read and checked."""

    task: str
    # Ops for the task "guard", case files for the others.
    targets: Sequence[str]
    options: Options
    schedule: Schedule = field(default_factory=Schedule)
    selection: Selection = field(default_factory=Selection)
    style: Style = field(default_factory=Style)
    outputs: Sequence[Output] = ()
    list_only: bool = False
    # Whether the tests are opcase's own without being asked for, so that no case shows a project.
    has_no_cases_of_its_own: bool = False
    # A negative number is for ever.
    repeat: int = 1
    fail_fast: bool = False
    # gtest's flags that make an empty run a failure.
    empty_fails: bool = False
    journal: str = ""
    resume: bool = False
    only_failed: bool = False
    # Sees each result before it is recorded, and may change it.
    review: Callable[[Test, Result], None] = lambda test, result: None

    @property
    def dialect(self) -> Dialect:
        return dialect_for(self.options.compat)
