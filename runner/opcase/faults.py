"""Telling a reference that rejects some values from a machine that has failed."""

import errno
import re
from types import TracebackType
from typing import NamedTuple

from opcase.findings import Failure

# The libraries have no common class for these, so they are known by their words.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?(host |device )?memory|can('|no)t allocate|not enough memory|bad_alloc"
    r"|RESOURCE_EXHAUSTED|ALLOC(ATION)?_FAIL",
    re.IGNORECASE,
)
_DEVICE = re.compile(
    r"\b(CUDA|HIP|XPU|MPS|NPU|MLU)\b|(Accelerator|OutOfMemory)Error|CU(BLAS|DNN|DA_ERROR)_",
    re.IGNORECASE,
)
_DEVICE_ERROR = re.compile(
    r"AcceleratorError|\b(CUDA|HIP)( driver| runtime)? error|CUDA_ERROR_|device-side assert"
    r"|_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)"
)


def machine_fault(error: BaseException | None) -> str:
    """The cause "out-of-memory" or "device" if the machine is behind an error, or else ""."""
    while error is not None:
        if isinstance(error, Failure) and error.finding.cause == "device":
            return "device"
        if isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM:
            return "out-of-memory"
        if isinstance(error, RuntimeError):
            words = f"{type(error).__name__}: {error}"
            if _OUT_OF_MEMORY.search(words):
                return "device" if _DEVICE.search(words) else "out-of-memory"
            if _DEVICE_ERROR.search(words):
                return "device"
        error = error.__cause__
    return ""


def is_out_of_memory(error: BaseException) -> str:
    """Where memory has run out, "host" or "device", if that is what an error means."""
    fault = machine_fault(error)
    if fault == "device" and _OUT_OF_MEMORY.search(str(error)):
        return "device"
    return "host" if fault == "out-of-memory" else ""


class Raised(NamedTuple):
    """What an exception said. Keeping it would keep the tensors of every frame, in a cycle."""

    kind: type[Exception]
    words: str
    kind_of_cause: type


class IfValid:
    """Surrounds a run of an op's code on values that may be outside the op's domain.

    An exception means that they are, and ends the block quietly. A fault of the machine says
    nothing about the values, and passes through: without that run a bound could be too narrow.
    """

    error: Raised | None = None

    def __enter__(self) -> "IfValid":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception) or machine_fault(error):
            return False
        self.error = Raised(type(error), str(error), type(error.__cause__))
        return True
