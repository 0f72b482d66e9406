"""What this process's code came from: modules, shared libraries, files it read, and packages."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

_OPCASE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_INSTALLED_FOLDERS = {"site-packages", "dist-packages"}
_INSTALLED_ROOTS = tuple(
    os.path.join(spelling, "")
    for root in (
        os.path.dirname(os.__file__),
        os.path.join(sys.base_prefix, "lib"),
        *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/proc", "/sys"),
        _OPCASE,
    )
    for spelling in (root, os.path.realpath(root))
)
# A line of /proc/self/maps for executable pages that come from a file.
_MAPPED_CODE = re.compile(rb"^\S+ ..x. \S+ \S+ \d+ +(/(?!memfd:|dev/zero).*)$", re.MULTILINE)


class LoadedCode:
    """Finds the user's files that this process has taken in since it was last asked.

    Besides modules and libraries, those are the files in `folders` that the user's Python opens
    for reading, such as a kernel's source for a JIT, or a table of tile sizes.
    """

    def __init__(self, folders: Iterable[str]) -> None:
        self.folders = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
        self._known = {os.path.realpath(sys.executable)}
        self._read: set[str] = set()
        self._sizes = (0, b"")
        sys.addaudithook(self._on_event)

    def new_files(self) -> set[str]:
        """This runs after every test, so it looks closely only when a size has changed."""
        files, self._read = self._read, set()
        if (sizes := (len(sys.modules), _size_of_libraries())) != self._sizes:
            self._sizes = sizes
            files |= module_files() | library_files()
        files -= self._known
        self._known |= files
        return files

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open":
            return
        path, _, flags = arguments
        if isinstance(path, int) or flags & os.O_ACCMODE != os.O_RDONLY:
            return
        if not _is_users_doing(sys._getframe().f_back):
            return
        with suppress(OSError):
            file = os.path.abspath(os.fsdecode(path))
            if not file.startswith(self.folders) or is_installed(file) or file.endswith(".pyc"):
                return
            if os.path.isfile(file):
                self._read.add(file)


def _is_users_doing(frame: FrameType | None) -> bool:
    """Whether the user's code is nearer than opcase's, which reads case files, on the stack."""
    while frame and not frame.f_code.co_filename.startswith(_OPCASE):
        if os.path.isabs(frame.f_code.co_filename) and not is_installed(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def module_files() -> set[str]:
    # Through __dict__, since asking a lazy module for an attribute imports it.
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    return {
        file
        for file in files
        if isinstance(file, str) and not is_installed(file) and os.path.isabs(file)
    }


def installed_packages() -> Iterator[str]:
    """The .dist-info folder of each, whose name has its version."""
    for folder in sys.path:
        if os.path.basename(folder) in _INSTALLED_FOLDERS and os.path.isdir(folder):
            names = (name for name in os.listdir(folder) if name.endswith(".dist-info"))
            yield from (os.path.join(folder, name) for name in sorted(names))


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED_ROOTS) or not _INSTALLED_FOLDERS.isdisjoint(file.split("/"))


def library_files() -> set[str]:
    with suppress(OSError):
        mapped = _MAPPED_CODE.findall(Path("/proc/self/maps").read_bytes())
        return {file for file in map(os.fsdecode, mapped) if not is_installed(file)}
    return set()


def _size_of_libraries() -> bytes:
    """The line of /proc for the code that is mapped; empty on a system without one."""
    try:
        descriptor = os.open("/proc/self/status", os.O_RDONLY)
    except OSError:
        return b""
    status = os.read(descriptor, 1 << 16)
    os.close(descriptor)
    return status.partition(b"VmLib:")[2].partition(b"\n")[0]
