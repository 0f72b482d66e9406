"""Loading a shared library that may have been built with AddressSanitizer.

That sanitizer's runtime replaces malloc, so it must be in a process from its start.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path

from opcase.errors import NeedsPreload, UsageError

# A line of ldd's output, for GCC's runtime or Clang's.
_RUNTIME = re.compile(r"^\s*((?:libasan|libclang_rt\.asan)\S*) => (/.*?(?= \(0x))?", re.MULTILINE)
# Python does not link this, and the sanitizer aborts on a C++ exception if it was not there first.
_CXX_LIBRARY = "libstdc++.so.6"


def in_worker() -> bool:
    return os.environ.get("OPCASE_WORKER") == str(os.getpid())


def open_shared(binary: Path, name: Path) -> ctypes.CDLL:
    """`name` is the file that the user gave. Raises UsageError, or NeedsPreload in a worker."""
    if not hasattr(ctypes.CDLL(None), "__asan_init") and (runtime := _runtime_of(binary)):
        libraries = f"{runtime}:{_CXX_LIBRARY}"
        if in_worker():
            raise NeedsPreload(libraries)
        raise UsageError(
            f"{name} is built with AddressSanitizer. To load it outside a worker, start with\n"
            f"  LD_PRELOAD={libraries} ASAN_OPTIONS=detect_leaks=0"
        )
    try:
        return ctypes.CDLL(str(binary))
    except OSError as error:
        message = f"cannot load the library {name}: {error}"
        if re.search("undefined symbol: __(a|ub)san", str(error)):
            message += "\nlink it with its -fsanitize flags, and with Clang's -shared-libsan"
        raise UsageError(message) from None


def _runtime_of(binary: Path) -> str:
    """The one that the library needs, itself or through those that it links; empty for none."""
    try:
        done = subprocess.run(["ldd", binary], capture_output=True, check=False)
    except OSError:
        return ""
    found = _RUNTIME.search(os.fsdecode(done.stdout))
    return (found[2] or found[1]) if found else ""
