"""One thing that can be changed about a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A call's input tensors, each where it lies, and its scalar settings, by name.
Values = Mapping[str, Any]


@dataclass(frozen=True)
class Change:
    """Changes can be made one on top of another, so that one call tries several."""

    # What a kernel lists as `unsupported` to be spared it.
    kind: str
    # Completes "with ...".
    words: str
    # Gives the values that change, from those so far. It leaves its argument as it is.
    apply: Callable[[Values], Values]
    # What to try where this one is too much for the reference or the kernel.
    milder: "Change | None" = None
    # Whether it makes the call ill-conditioned, so that only a gross error counts.
    is_extreme: bool = False
    # Whether it may be the first to leave some floats unread, as a length that was full does.
    may_leave_unread: bool = False


def to_values(kind: str, words: str, values: Values, milder: Change | None = None) -> Change:
    return Change(kind, words, lambda _: values, milder)
