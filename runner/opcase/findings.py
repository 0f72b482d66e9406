"""A failure as data, and the one place where it is put into words."""

from collections.abc import Callable
from enum import Enum
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The kind of finding for a change to an input's own elements.
MODIFIED = "modified"
# That for wrong values at the places which a mask calls padding.
IN_PADDING = "padding"


class Blame(Enum):
    """Whose fault a failure is."""

    KERNEL = "kernel"
    OP = "op"
    CASE = "case"
    RUNNER = "runner"


# Every other cause is the kernel's fault.
_BLAME = {
    "reference": Blame.OP,
    "gradient": Blame.OP,
    "case": Blame.CASE,
    "weak": Blame.CASE,
    "xpass": Blame.CASE,
    "skip": Blame.CASE,
    "device": Blame.RUNNER,
    "out-of-memory": Blame.RUNNER,
    "cluster": Blame.RUNNER,
    "internal": Blame.RUNNER,
}


def blame_for(cause: str) -> Blame:
    return _BLAME.get(cause, Blame.KERNEL)


def runs_op_code(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks whatever a function raises as the op's fault, and leaves its type as it is."""

    @wraps(function)
    def marking(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            vars(error)["_opcase_blame"] = Blame.OP
            raise

    return marking


def blame_for_error(error: Exception) -> Blame:
    blame: Blame = vars(error).get("_opcase_blame", Blame.RUNNER)
    return blame


class Stage(NamedTuple):
    """Which of a test's calls of the kernel is meant. The default is the first."""

    # The rerun's name, as in --no-check.
    rerun: str = ""
    # Such as "on the rerun with strided buffers".
    words: str = ""
    # What to do about a failure here, where it may be no bug.
    advice: str = ""
    # What a crash here means.
    crash_hint: str = ""
    # False for a call whose outputs do not count, such as that of a neighbour.
    is_judged: bool = True
    # Whether it is an import or a constructor, which may compile and so gets more time.
    is_build: bool = False

    def with_advice(self, more: str) -> "Stage":
        return self._replace(advice=f"{self.advice}\n{more}".strip()) if more else self


class Finding(NamedTuple):
    """One thing that was wrong. Programs read its fields, and people read `describe()`."""

    # The kind of failure in a word, such as "values" or "crash".
    cause: str
    # What was seen.
    detail: str
    # The input or output that it was seen in.
    tensor: str = ""
    # The class of an exception, the name of a signal, or the status of a refusal.
    kind: str = ""
    # What the wrong elements have in common, such as "never written".
    patterns: tuple[str, ...] = ()
    # "all" or "some", if that many of them are NaN, and where that came from, once it is known.
    stray_nan: str = ""
    source_of_nan: str = ""
    heat_map: dict[str, Any] | None = None
    stage: Stage = Stage()
    # Whether the process may be left damaged, so that no other test should run in it.
    spoils_process: bool = False
    # What else was wrong with the same call.
    others: tuple["Finding", ...] = ()

    @property
    def blame(self) -> Blame:
        return blame_for(self.cause)

    @property
    def symptom(self) -> str:
        """As much of it as failures with one origin tend to share."""
        words = self.cause
        if self.tensor:
            words += f" in {self.tensor}"
        if self.kind:
            words += f" ({self.kind})"
        if self.stage.rerun:
            words += f", on the {self.stage.rerun} rerun"
        return words

    def describe(self, first: str = "the first call") -> str:
        lines = []
        if not self.stage.is_judged:
            lines.append(f"{self.stage.words}:")
        elif self.stage.words:
            lines.append(f"{first} was right, but {self.stage.words}:")
        for finding in (self, *self.others):
            lines.append(finding.detail)
            if patterns := finding._all_patterns():
                lines.append(f"  pattern: {'; '.join(patterns)}")
        if self.stage.advice:
            lines.append(self.stage.advice)
        return "\n".join(lines)

    def _all_patterns(self) -> tuple[str, ...]:
        if self.source_of_nan:
            return f"{self.stray_nan} NaN, from {self.source_of_nan}", *self.patterns
        if self.stray_nan == "all":
            return "all NaN", *self.patterns
        return self.patterns


class Failure(Exception):
    """Ends a test with a finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.describe()


def as_assertion(finding: Finding, message: str, **more: Any) -> AssertionError:
    """A failure as a Python caller gets it, with `cause` and any more as attributes."""
    error = AssertionError(message)
    vars(error).update(cause=finding.cause, **more)
    return error


def failure(cause: str, detail: str, **facts: Any) -> Failure:
    """A Failure with a new Finding, whose other fields `facts` has."""
    return Failure(Finding(cause, detail, **facts))
