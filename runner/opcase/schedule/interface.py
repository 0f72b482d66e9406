"""What every way of running tests has in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from opcase.records import Result, Test

Results = Generator[tuple[int, Result], None, None]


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

    @abstractmethod
    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the Service. An iterator comes back as a list."""

    @abstractmethod
    def run(self, tests: Sequence[Test]) -> Results:
        """Each test's index and result, as it ends."""

    @abstractmethod
    def close(self) -> None: ...

    def run_one(self, test: Test) -> Result:
        ((_, result),) = self.run([test])
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
