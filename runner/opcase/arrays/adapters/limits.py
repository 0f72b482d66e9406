"""Keeping the eps, or the floor, that a reference takes from the dtype of a tensor.

A widened run shows the reference float64, whose limits would make it another function. So `finfo`
gives each place in its code the answer that the place got in a run in the call's own dtypes.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# What a place is noted with until a run in the call's own dtypes has reached it.
UNKNOWN = object()


@contextmanager
def replaced(module: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)


@contextmanager
def limits_as_written(library: Any, asked: dict[Any, Any], is_as_written: bool) -> Iterator[None]:
    """`asked` is filled in by a run as written, and read by any other."""
    finfo, thread = library.finfo, threading.get_ident()

    def kept_finfo(*dtype: Any) -> Any:
        caller = sys._getframe(1)
        package = caller.f_globals.get("__name__", "")
        # The library's own functions are right to follow the dtype that they compute in.
        if threading.get_ident() != thread or package.startswith(f"{library.__name__}."):
            return finfo(*dtype)
        place = caller.f_code, caller.f_lasti
        if is_as_written:
            asked[place] = dtype
        written = asked.setdefault(place, UNKNOWN)
        return finfo(*(dtype if written is UNKNOWN else written))

    with replaced(library, "finfo", kept_finfo):
        yield
