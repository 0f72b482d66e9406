"""The fault zoo's index, read without importing its plugins."""

import ast
from pathlib import Path
from typing import NamedTuple

ZOO = Path(__file__).with_name("zoo")


class Fault(NamedTuple):
    backend: str
    plugin: Path
    op: str
    cause: str
    words: str

    @property
    def cases(self):
        own = ZOO / f"{self.plugin.stem}_cases"
        return own if own.is_dir() else ZOO.parent.parent / "cases" / self.op


def expected_in(plugin):
    """The value of its EXPECTED."""
    for statement in ast.parse(plugin.read_text()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "EXPECTED":
            return ast.literal_eval(statement.value)
    return {}


FAULTS = [
    Fault(backend, plugin, *expected)
    for plugin in sorted(ZOO.glob("*.py"))
    for backend, expected in expected_in(plugin).items()
]
