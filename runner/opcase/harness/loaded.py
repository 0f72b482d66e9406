"""The files of code that this process has loaded, apart from installed packages."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_INSTALLED_FOLDERS = {"site-packages", "dist-packages"}
_INSTALLED_ROOTS = tuple(
    os.path.join(spelling, "")
    for root in (
        os.path.dirname(os.__file__),
        os.path.join(sys.base_prefix, "lib"),
        *("/lib", "/lib64", "/usr/lib", "/usr/lib64"),
        os.path.dirname(os.path.dirname(__file__)),
    )
    for spelling in (root, os.path.realpath(root))
)
# A line of /proc/self/maps for executable pages that come from a file.
_MAPPED_CODE = re.compile(rb"^\S+ ..x. \S+ \S+ \d+ +(/(?!memfd:|dev/zero).*)$", re.MULTILINE)
_LIBRARY_SIZE = re.compile(rb"VmLib:.*")


class LoadedCode:
    """Finds the modules and shared libraries that are new since it was last asked."""

    def __init__(self) -> None:
        self._known = {os.path.realpath(sys.executable)}
        self._module_count, self._library_size = 0, [b""]

    def new_files(self) -> set[str]:
        """This runs after every test, so it looks closely only when a count has changed."""
        files = set()
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            files |= module_files()
        if (size := _LIBRARY_SIZE.findall(_about_process("status"))) != self._library_size:
            self._library_size = size
            mapped = map(os.fsdecode, set(_MAPPED_CODE.findall(_about_process("maps"))))
            files.update(file for file in mapped if not _is_installed(file))
        files -= self._known
        self._known |= files
        return files


def module_files() -> set[str]:
    # Through __dict__, since asking a lazy module for an attribute imports it.
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    return {
        file
        for file in files
        if isinstance(file, str) and not _is_installed(file) and os.path.isabs(file)
    }


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED_ROOTS) or not _INSTALLED_FOLDERS.isdisjoint(file.split("/"))


def _about_process(topic: str) -> bytes:
    """Empty on a system without /proc."""
    with suppress(OSError):
        return Path("/proc/self", topic).read_bytes()
    return b""
