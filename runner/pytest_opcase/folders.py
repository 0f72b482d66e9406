"""Which files are cases. In a case folder all are, as for `opcase run`; elsewhere, by their looks.

A case folder is one that [tool.opcase] lists. If it holds a case, so is a folder called `cases`,
and one that pytest was given and that has no Python tests.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from opcase.case.discovery import case_files
from opcase.config import config_file, read_config
from opcase.errors import UsageError
from pytest_opcase import has_case_suffix
from pytest_opcase.sniff import is_blank, looks_like_case


class Folders:
    """The folders of one pytest session."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, config = session, session.config
        self._roots = (config.rootpath, config.invocation_params.dir)
        self._is_case_folder = cache(self._decide)
        self._has_case = cache(_has_case)

    def is_case(self, file: Path) -> bool:
        if self._session.isinitpath(file) or looks_like_case(file):
            return True
        if self._in_case_folder(file.parent):
            return True
        return is_blank(file) and self._has_case(file.parent)

    def has_cases_below(self, folder: Path) -> bool:
        """Whether there are cases in a folder that pytest does not enter.

        It may be a huge one, such as node_modules, so it is searched only if cases are near.
        """
        near = (folder.parent, folder, folder / "cases")
        if not (
            any(map(self._has_case, near))
            or self._in_case_folder(folder)
            or any(each.is_relative_to(folder) for each in _configured(folder))
        ):
            return False
        return any(map(self.is_case, files_below(folder)))

    def _in_case_folder(self, folder: Path) -> bool:
        return any(map(self._is_case_folder, (folder, *folder.parents)))

    def _decide(self, folder: Path) -> bool:
        if folder in _configured(folder):
            return True
        if any(folder in root.parents for root in self._roots):
            return False
        if folder.name != "cases" and not self._was_given_for_cases(folder):
            return False
        return any(looks_like_case(file) or is_blank(file) for file in files_below(folder))

    def _was_given_for_cases(self, folder: Path) -> bool:
        if not self._session.isinitpath(folder) or folder == self._roots[1]:
            return False
        if (folder / "pyproject.toml").exists() or (folder / "cases").is_dir():
            return False
        patterns = self._session.config.getini("python_files")
        return not any(any(folder.rglob(pattern)) for pattern in patterns)


def files_below(folder: Path) -> Iterator[Path]:
    """What `opcase run` would take for cases."""
    with suppress(UsageError):
        yield from map(Path, case_files([str(folder)]))


def _has_case(folder: Path) -> bool:
    """Whether a file directly in the folder looks like a case."""
    with suppress(OSError):
        return any(has_case_suffix(f.name) and looks_like_case(f) for f in folder.iterdir())
    return False


def _configured(folder: Path) -> list[Path]:
    with suppress(UsageError):  # which is reported once a case is collected
        return [Path(os.path.abspath(each)) for each in read_config(config_file([folder])).cases]
    return []
