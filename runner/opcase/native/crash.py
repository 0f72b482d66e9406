"""A native stack for crashes in compiled kernels, where a compiler is at hand to build it."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

from opcase.errors import NotSupported, UsageError
from opcase.native.compiler import compiled
from opcase.native.sanitizers import in_worker


@cache
def install_crash_handler() -> None:
    # Outside a worker the signals belong to a debugger, or to the user's program.
    if in_worker():
        with suppress(NotSupported, UsageError, OSError):
            ctypes.CDLL(str(compiled(Path(__file__).with_name("crash.c"), ())[0])).install()
