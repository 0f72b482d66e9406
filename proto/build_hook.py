"""Build step: compile the schema, and put it and the cases in the wheel."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileSchema(BuildHookInterface):
    """The hook that pyproject.toml names."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        sources, compiled = runpy.run_path(str(root / "proto" / "build_schema.py"))["build"](root)
        if version != "editable":
            build_data["force_include"] |= {
                str(compiled): "opcase/schema.binpb",
                str(root / "cases"): "opcase/bundled_cases",
                str(sources): "opcase/include/opcase",
            }
