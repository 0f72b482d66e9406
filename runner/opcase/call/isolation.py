"""Keeping what a kernel does to its process from the reference and from other kernels."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opcase.call.conventions import frames_in_use
from opcase.errors import Refusal
from opcase.findings import failure
from opcase.native import float_state
from opcase.ops.kernel import Kernel


class Switch(NamedTuple):
    """A setting of an array library that holds for the whole process."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


# A kernel may set a switch in its first call alone, so it finds each as it left it.
_left_by: WeakKeyDictionary[Kernel, dict[Switch, Any]] = WeakKeyDictionary()


@contextmanager
def switched(values: dict[Switch, Any]) -> Iterator[None]:
    before = {switch: switch.read() for switch in values}
    try:
        for switch, value in values.items():
            switch.write(value)
        yield
    finally:
        for switch, value in before.items():
            switch.write(value)


@contextmanager
def staying_in_folder() -> Iterator[None]:
    """Cases and their data are named by relative paths."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


class Isolation:
    """Surrounds a call of a kernel, and undoes what the call changed."""

    def __init__(self, kernel: Kernel, check_float_state: bool) -> None:
        self._kernel, self._checks_float_state = kernel, check_float_state

    def __enter__(self) -> None:
        float_state.reset()
        self._folder = os.getcwd()
        self._watched: list[Switch] = []
        wanted: dict[Switch, Any] = {}
        for frame in frames_in_use():
            self._watched += frame.switches
            wanted |= frame.switches_for_testing()
        self._before = {switch: switch.read() for switch in (*self._watched, *wanted)}
        for switch, value in (wanted | _left_by.get(self._kernel, {})).items():
            switch.write(value)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        os.chdir(self._folder)
        changed = {s: now for s, before in self._before.items() if (now := s.read()) != before}
        for switch in changed:
            switch.write(self._before[switch])
        _left_by[self._kernel] = {s: now for s, now in changed.items() if s in self._watched}
        changes = float_state.reset()
        # What else the kernel raised says more.
        if changes and self._checks_float_state and (kind is None or issubclass(kind, Refusal)):
            raise failure(
                "float-state",
                f"the kernel left the floating-point state changed: {changes}\n"
                "  that alters its caller's arithmetic; restore the state before returning",
                # Threads that the call started have inherited the state.
                spoils_process=True,
            )
