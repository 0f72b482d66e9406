"""Refusing to test the bundled kernels in place of the user's.

With no backend named and none registered, opcase tests its own NumPy kernels. That is right only
for a user who plainly has no kernels, so this looks for signs of some that were not loaded.
"""

import ast
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from opcase.config import table_in
from opcase.errors import UsageError
from opcase.files import read_text

WAY_OUT = "to test the bundled kernels, ask for the backend numpy"
_REGISTERING = {"kernel", "load_library"}
# Other tools' settings, in which a user may have named kernels.
_SETTINGS = ("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg")
_NAMING_KERNELS = re.compile(
    r"^[^#;\n]*(--opcase-(?:plugin|library))|^(\[(?:tool:)?opcase\])", re.MULTILINE
)
_UNREAD = ("opcase.toml", ".opcase.toml", "pyproject.toml.txt", "Pyproject.toml")
# The search below the working folder ends here, since that may be a whole home folder.
_MOST_FOLDERS = 2000
_NOT_ENTERED = ("node_modules", "site-packages", "__pycache__")


def check_user_has_no_kernels(case_files: Iterable[str], *, looks_below: bool = False) -> None:
    """`looks_below` is for a run that has no cases of the user's to show where the project is."""
    here = Path.cwd()
    starts = {here, *(here / folder for folder in set(map(os.path.dirname, case_files)))}
    folders = {above for start in starts for above in (start, *start.parents)}
    folders |= {tests for tests in here.glob("test*") if tests.is_dir()}  # as pytest looks there
    for folder in itertools.chain(sorted(folders), _below(here) if looks_below else ()):
        for sign in _signs(folder):
            raise UsageError(f"no kernel of yours is loaded, but {sign}; {WAY_OUT}")


def _below(top: Path) -> Iterator[Path]:
    """The nearest folders first."""
    waiting = deque([top])
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        yield (folder := waiting.popleft())
        with suppress(OSError), os.scandir(folder) as entries:
            names = (each.name for each in entries if each.is_dir(follow_symlinks=False))
            waiting += (folder / n for n in sorted(names) if n[0] != "." and n not in _NOT_ENTERED)


def _signs(folder: Path) -> Iterator[str]:
    def readable(names: Sequence[str]) -> list[Path]:
        files = (folder / name for name in names)
        return [file for file in files if os.path.isfile(file) and os.access(file, os.R_OK)]

    for file in readable(["pyproject.toml"]):
        table = table_in(file) or {}
        if table.get("plugins") or table.get("libraries"):
            yield f"{file} lists some: run opcase in that folder, on that project's cases"
    for file in readable(_SETTINGS):
        if found := _NAMING_KERNELS.search(read_text(file, "settings")):
            yield f"{file} has {found[1] or found[2]}: list them in [tool.opcase] of pyproject.toml"
    for file in readable(_UNREAD):
        if "plugins" in (text := read_text(file, "settings")) or "libraries" in text:
            yield f"{file} is not read: opcase's settings go in [tool.opcase] of pyproject.toml"
    for file in readable(["conftest.py"]):
        if _registers_kernels(file, [folder, Path.cwd(), Path("src")], set()):
            yield f"{file} has some: name it as a plugin, by flag or in [tool.opcase]"


def _registers_kernels(file: Path, roots: Sequence[Path], seen: set[Path]) -> bool:
    """Whether importing it would, by its text and that of the user's modules that it imports."""
    seen.add(file)
    try:
        nodes = list(_outside_fixtures(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return False
    modules, names = set[str](), set[str]()
    for node in nodes:
        if isinstance(node, ast.Import):
            modules.update(each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module or "")
            modules.update(f"{node.module or ''}.{each.name}" for each in node.names)
            names.update(each.name for each in node.names)
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytest_plugins":
            listed = (each for each in ast.walk(node.value) if isinstance(each, ast.Constant))
            modules.update(str(each.value) for each in listed)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
    if "opcase" in modules and names & _REGISTERING:
        return True
    imported = (
        root / (module.strip(".").replace(".", "/") + ending)
        for root, module in itertools.product([file.parent, *roots], sorted(modules - {""}))
        for ending in (".py", "/__init__.py")
    )
    return any(_registers_kernels(each, roots, seen) for each in imported if each not in seen)


def _outside_fixtures(node: ast.AST) -> Iterator[ast.AST]:
    """A fixture runs after the tests are listed, so its kernels are for its own tests."""
    if not any("fixture" in ast.unparse(each) for each in getattr(node, "decorator_list", ())):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_fixtures(child)
