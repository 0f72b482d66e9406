"""What crosses between processes: a test's description one way, its result the other."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Status = Literal["passed", "failed", "skipped"]


class Test(NamedTuple):
    suite: str
    case: str
    backend: str
    file: str
    variant: int = 0
    point: int = 0
    # "run", "guard", "audit" or "bench"; `detail` says which guard, or which backends to time.
    task: str = "run"
    detail: str = ""
    # The file's bytes, for a case that is not on this machine's disk.
    content: bytes | None = None
    # The name in reports, where it is not the usual one.
    alias: str = ""

    @property
    def name(self) -> str:
        return self.alias or f"{self.suite}.{self.case}" + (self.backend and f"/{self.backend}")


@dataclass
class Result:
    name: str
    op: str
    backend: str
    file: str
    status: Status = "passed"
    # The kind of failure in a word, such as "values" or "crash".
    cause: str = ""
    message: str = ""
    line: int = 0
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    # For each output: its margin and criteria, by name. A complex score is a pair.
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    point: dict[str, str] = field(default_factory=dict)
    properties: dict[str, str] = field(default_factory=dict)
    # What only some results have: a heat map, the case's text, timings, a fingerprint.
    extras: dict[str, Any] = field(default_factory=dict)
    # The process that ran the test may have damaged memory.
    tainted: bool = False

    @classmethod
    def of(cls, test: Test, status: Status = "passed", cause: str = "", message: str = "") -> "Result":
        return cls(test.name, test.suite, test.backend, test.file, status, cause, message)


@dataclass
class Census:
    """What collection left out, and the backends that it chose."""

    backends: tuple[str, ...] = ()
    deselected: int = 0
    dropped: int = 0
