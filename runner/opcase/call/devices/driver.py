"""Using the object that a device is declared with, so that what fails is blamed on the device."""

import ctypes
import operator
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opcase.errors import DeclarationError
from opcase.findings import Failure, failure

REQUIRED = ("allocate", "free", "copy_in", "copy_out", "synchronize")
# Each of these is of use only with the other of its pair.
_PAIRS = (("start_timer", "stop_timer"), ("queue_delay", "queue_copy"))


def check_functions(name: str, declared: object) -> None:
    """For a class or an instance of it."""

    def has(function: str) -> bool:
        return callable(getattr(declared, function, None))

    if missing := [function for function in REQUIRED if not has(function)]:
        raise DeclarationError(f"the device {name} lacks {' and '.join(missing)}")
    for first, second in _PAIRS:
        if has(first) != has(second):
            raise DeclarationError(f"the device {name} needs both {first} and {second}, or neither")


def headline(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Driver:
    """Calls a device's functions one at a time, and turns what they raise into a Failure."""

    def __init__(self, name: str, declared: Any) -> None:
        self.name, self.declared = name, declared
        # After a fault, further errors say nothing new.
        self.has_failed = False
        self._lock = threading.RLock()

    def stated(self, attribute: str, default: Any = None) -> Any:
        return getattr(self.declared, attribute, None) or default

    def call(self, function: str, *arguments: Any, purpose: str = "") -> Any:
        """`purpose` completes "the device cannot ..."."""
        try:
            with self._lock:
                return getattr(self.declared, function)(*arguments)
        except Exception as error:
            problem = f"cannot {purpose}" if purpose else f"failed in {function}"
            raise self.fault(f"{problem}: {headline(error)}") from None

    def wait_for_kernel(self, function: str) -> Any:
        """A queued kernel's fault shows only when something waits for it."""
        try:
            with self._lock:
                return getattr(self.declared, function)()
        except Exception as error:
            self.has_failed = True
            detail = f"the kernel crashed on the device, or {self.name} was lost: {headline(error)}"
            if hint := self.stated("crash_hint"):
                detail += f"\n  {hint}"
            raise failure("crash", detail, spoils_process=True) from None

    def fault(self, problem: str) -> Failure:
        self.has_failed = True
        return failure("device", f"the device {self.name} {problem}", spoils_process=True)

    def during_call(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.stated("during_call", nullcontext)()
        return context

    def pointer(self, thing: Any) -> int:
        """A handle or a stream, as a C kernel gets it."""
        if self.stated("as_pointer"):
            thing = self.call("as_pointer", thing)
        if isinstance(thing, ctypes.c_void_p):
            return thing.value or 0
        try:
            return operator.index(thing)
        except TypeError:
            kind = type(thing).__name__
            raise self.fault(f"needs as_pointer, to give its {kind} to a C kernel") from None
