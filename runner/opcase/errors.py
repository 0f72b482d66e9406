"""The exception family: a kernel's refusals, a bad case, a bad declaration, misuse."""

import os
import re
from collections.abc import Iterable
from itertools import dropwhile
from typing import ClassVar

_RUNNER = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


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


class InvalidCall(CaseError):
    """The op itself refuses a call that was meant to be valid."""

    def __init__(self, op: str, refusal: Refusal) -> None:
        super().__init__(
            f"the case is not a valid call of {op}: {refusal}\n"
            f"If the kernel should refuse it, add: expect_error {{ status: {refusal.status} }}"
        )
        self.refusal = refusal


class NeedsPreload(BaseException):
    """A worker must start again with these libraries. No handler of errors is to catch it."""

    def __init__(self, libraries: str) -> None:
        self.libraries = libraries


class Skip(Exception):
    """A test does not run, for this reason."""


# Words that mean the same in other tools, and whose nearest spelling would mean something else.
_SYNONYMS = (
    ("float16", "fp16", "f16", "half"),
    ("bfloat16", "bf16"),
    ("float32", "fp32", "f32", "float"),
    ("float64", "fp64", "f64", "double"),
    ("complex64", "complex_float"),
    ("int64", "long"),
    ("gaussian", "normal", "randn"),
    ("nhwc", "channels_last"),
    ("lower_bound", "low", "min"),
    ("upper_bound", "high", "max"),
    ("mu", "mean"),
    ("sigma", "std", "stddev"),
    ("op_name", "op"),
    ("--gtest_filter", "--filter"),
    ("--gtest_output", "--junitxml"),
)
_MOST_LISTED = 24
_MOST_LISTED_OF_AN_ENUM = 48


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its nearest spelling, else what is known."""
    names = list(dict.fromkeys(known))
    # A prefix that all of an enum's values share, such as DTYPE_, would make them all look near.
    starts = {name.partition("_")[0] for name in names}
    is_enum = len(starts) == 1 < len(names) and names[0].partition("_")[0].isupper()
    prefix = f"{starts.pop().lower()}_" if is_enum else ""
    by_stem = {name.lower().removeprefix(prefix): name for name in names}
    if meant := _nearest(word.lower().removeprefix(prefix), list(by_stem)):
        return f"; did you mean {' or '.join(by_stem[stem] for stem in meant)}?"
    if 0 < len(names) <= (_MOST_LISTED_OF_AN_ENUM if is_enum else _MOST_LISTED):
        return f"; expected one of {', '.join(names)}"
    return ""


def _nearest(word: str, known: list[str]) -> list[str]:
    """All that are equally near."""
    from difflib import SequenceMatcher, get_close_matches

    for same in ([word], *(group for group in _SYNONYMS if word in group)):
        if meant := [name for name in same if name in known]:
            return meant[:1]
    # Another number makes another thing: whoever writes int4 does not mean int64.
    numbers = re.findall(r"\d+", word)
    alike = [name for name in known if not numbers or re.findall(r"\d+", name) in ([], numbers)]
    close = get_close_matches(word, alike, n=4)
    nearness = {name: SequenceMatcher(None, name, word).ratio() for name in close}
    return [name for name in known if nearness.get(name) == max(nearness.values(), default=1)]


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
    # The runner's own call may pass through functools or contextlib.
    frames = list(dropwhile(lambda f: os.path.dirname(f.filename) == _STANDARD_LIBRARY, frames))
    if report.__cause__:  # an interpreter or a compiler wraps the error, and with it the place
        frames += [f for f in report.__cause__.stack if not f.filename.startswith(_RUNNER)][-1:]
    lines = [*report.format_exception_only(), *traceback.format_list(frames[-12:])]
    return "".join(lines).rstrip()
