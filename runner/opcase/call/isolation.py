"""Keeping what a kernel does to its process from the reference and from other kernels."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opcase.call import float_state
from opcase.call.conventions import frames_in_use
from opcase.errors import Refusal
from opcase.findings import failure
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


@contextmanager
def isolated(kernel: Kernel, check_float_state: bool) -> Iterator[None]:
    """Surrounds a call of a kernel, and undoes what the call changed."""
    float_state.reset()
    try:
        with staying_in_folder(), _own_switches(kernel):
            yield
    except Refusal:
        _restore_float_state(check_float_state)
        raise
    except BaseException:
        _restore_float_state(is_checked=False)  # what the kernel raised says more
        raise
    _restore_float_state(check_float_state)


def _restore_float_state(is_checked: bool) -> None:
    if (changes := float_state.reset()) and is_checked:
        raise failure(
            "float-state",
            f"the kernel left the floating-point state changed: {changes}\n"
            "  that alters its caller's arithmetic; restore the state before returning",
            # Threads that the call started have inherited the state.
            spoils_process=True,
        )


@contextmanager
def _own_switches(kernel: Kernel) -> Iterator[None]:
    before: dict[Switch, Any] = {}
    wanted: dict[Switch, Any] = {}
    for frame in frames_in_use():
        before |= {switch: switch.read() for switch in frame.switches}
        wanted |= frame.switches_for_testing()
    with switched(wanted | _left_by.get(kernel, {})):
        try:
            yield
        finally:
            left = {s: value for s in before if (value := s.read()) != before[s]}
            _left_by[kernel] = left
            for switch in left:
                switch.write(before[switch])
