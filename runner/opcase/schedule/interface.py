"""What every way of running tests has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar, cast

from opcase.records import LeftOut, Result, Test
from opcase.session import queries

if TYPE_CHECKING:
    from opcase.session.session import Session

Results = Generator[tuple[int, Result], None, None]
Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Query = Callable[Concatenate["Session", Arguments], Iterable[Item]]


@dataclass(frozen=True)
class Schedule:
    """Where a run's tests go, and how long each may take."""

    jobs: int = 1
    # Seconds for one call of a kernel. 0 is no limit.
    timeout: float = 300.0
    in_process: bool = False
    scheduler: str = ""

    @property
    def patience(self) -> float:
        """Seconds for what is not the kernel's time, such as an import or a reference."""
        return max(60.0, 10 * self.timeout) if self.timeout else float("inf")


class Executor(ABC):
    """Runs tests, and answers questions about them, wherever the user's code is loaded."""

    # Whether each test starts when the one before it has ended.
    is_serial = True
    # Is told now and then what a slow test is doing, where that can be seen.
    tell_progress: Callable[[str], None] | None = None

    @abstractmethod
    def ask(
        self, query: Query[Arguments, Item], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> list[Item]:
        """Call a function of session/queries.py where the session is."""

    @abstractmethod
    def run(self, tests: Sequence[Test]) -> Results:
        """Each test's index and result, as it ends."""

    @abstractmethod
    def close(self) -> None: ...

    def list_tests(self, targets: Sequence[str], task: str = "run") -> tuple[list[Test], LeftOut]:
        """`targets` are ops for the task "guard", and case files for the others."""
        tests = self.ask(queries.listing, targets, task)
        left_out = cast(LeftOut, tests.pop())
        if left_out.falls_back:
            from opcase.session.own_kernels import check_user_has_no_kernels

            check_user_has_no_kernels(() if task == "guard" else targets)
        return cast(list[Test], tests), left_out

    def run_one(self, test: Test) -> Result:
        ((_, result),) = self.run([test])
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
