"""Finding case files."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from opcase.errors import UsageError
from opcase.files import SUFFIXES, check_suffix


def bundled_cases() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "bundled_cases"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "cases"


def default_paths(configured: Sequence[str]) -> list[str]:
    return list(configured) or ["cases" if os.path.isdir("cases") else str(bundled_cases())]


def case_files(paths: Sequence[str]) -> list[str]:
    """The files that are named, and those at any depth in the folders that are; each once."""
    found: dict[tuple[str, str], str] = {}
    real_folder = cache(os.path.realpath)
    for path in paths:
        if not os.path.lexists(path):
            raise UsageError(f"{path} does not exist")
        if not os.path.isdir(path):
            check_suffix(path)
        for file in _below(path) if os.path.isdir(path) else [path]:
            folder, name = os.path.split(file)
            found.setdefault((real_folder(folder), name), file)
    return list(found.values())


def _below(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read the folder {error.filename}: {error.strerror}")

    visited = set()
    for folder, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        # Names with a leading dot are editors' and systems' own files.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield os.path.join(folder, name)


def upstream_folder(folder: str) -> list[str]:
    """--cases_dir leaves out every path with "invalid" in it, and links to its own files.

    Any other link is a case, as in the trees of links that Bazel builds.
    """
    files = case_files([folder])
    real_files = {os.path.realpath(file) for file in files if not os.path.islink(file)}
    return [
        file
        for file in files
        if "invalid" not in os.path.relpath(file, folder)
        and not (os.path.islink(file) and os.path.realpath(file) in real_files)
    ]
