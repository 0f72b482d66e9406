"""Where tests run: the interface, and running them in this process."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from opcase.options import Options
from opcase.records import Result, Test

Results = Generator[tuple[int, Result], None, None]


@dataclass(frozen=True)
class Schedule:
    jobs: int = 1
    # Seconds for one call of a kernel.
    timeout: float = 300.0
    in_process: bool = False
    scheduler: str = ""


class Executor(ABC):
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


class InProcess(Executor):
    def __init__(self, options: Options) -> None:
        from opcase.harness.service import Service
        from opcase.harness.session import Session

        self.service = Service(Session(options))

    def ask(self, method: str, *arguments: Any) -> Any:
        answer = getattr(self.service, method)(*arguments)
        return list(answer) if isinstance(answer, Generator) else answer

    def run(self, tests: Sequence[Test]) -> Results:
        for index, test in enumerate(tests):
            yield index, self.service.run(test)

    def close(self) -> None:
        self.service.session.release()


def start(options: Options, schedule: Schedule) -> Executor:
    if schedule.scheduler:
        from opcase.schedule.cluster import Cluster

        return Cluster(options, schedule)
    if schedule.in_process:
        return InProcess(options)
    from opcase.schedule.pool import Pool

    return Pool(options, schedule)
