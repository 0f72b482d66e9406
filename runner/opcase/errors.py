"""The exception family: a kernel's refusals, a bad case, a bad declaration, misuse."""

import os
from collections.abc import Iterable
from typing import ClassVar

_RUNNER = os.path.dirname(__file__) + os.sep


class Refusal(Exception):
    """A kernel declined a call and left its outputs untouched."""

    status: ClassVar[str]


class BadParam(Refusal):
    """The call is wrong: a rank, shape, value or parameter breaks the op's rules."""

    status = "BAD_PARAM"


class NotSupported(Refusal):
    """The call asks for something that this kernel lacks, such as a dtype."""

    status = "NOT_SUPPORTED"


class UsageError(Exception):
    """The run cannot start: a flag, plugin, library or setting is wrong."""


class DeclarationError(UsageError):
    """An op or a kernel is declared wrongly."""


class CaseError(Exception):
    """A case is malformed.

    `at` is the path of the field at fault, as in ("input", 2, "shape"). Whoever knows the file
    turns it into `line`.
    """

    def __init__(self, cause: str, at: tuple[str | int, ...] = (), line: int = 0) -> None:
        super().__init__(cause)
        self.at = at
        self.line = line


class Skip(Exception):
    """A test does not run, for this reason."""


# Words of other tools, whose nearest spelling here would mean something else.
_SYNONYMS = {
    **dict.fromkeys(("dtype_float16", "dtype_fp16", "half", "fp16"), ("dtype_half", "float16")),
    **dict.fromkeys(("dtype_float32", "dtype_fp32", "float", "fp32"), ("dtype_float", "float32")),
    **dict.fromkeys(("dtype_float64", "double"), ("dtype_double", "float64")),
    "--filter": ("--gtest_filter",),
    "--junitxml": ("--gtest_output",),
}


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its nearest spelling, else what is known."""
    from difflib import get_close_matches

    by_lower_case = {name.lower(): name for name in known}
    meant = [name for name in _SYNONYMS.get(word.lower(), ()) if name in by_lower_case]
    close = meant or get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"; did you mean {by_lower_case[close[0]]}?"
    if 0 < len(by_lower_case) <= 24:
        return f"; expected one of {', '.join(by_lower_case.values())}"
    return ""


def missing_extra(user: str, error: ModuleNotFoundError) -> UsageError:
    package = (error.name or "").partition(".")[0]
    return UsageError(f"{user} needs the package {package}, which is not installed")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def user_traceback(error: BaseException) -> str:
    """An exception with the user's frames alone."""
    import traceback

    report = traceback.TracebackException.from_exception(error)
    frames = [f for f in report.stack if not f.filename.startswith((_RUNNER, "<frozen"))]
    if report.__cause__:  # an interpreter or a compiler wraps the error, and with it the place
        frames += [f for f in report.__cause__.stack if not f.filename.startswith(_RUNNER)][-1:]
    lines = [*report.format_exception_only(), *traceback.format_list(frames[-12:])]
    return "".join(lines).rstrip()
