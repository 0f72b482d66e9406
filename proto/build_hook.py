"""Build step: compile the schema, and put it and the cases in the wheel."""

import runpy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileSchema(BuildHookInterface):
    """The hook that pyproject.toml names."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self._sources = Path(self.root), TemporaryDirectory()
        sources, compiled = Path(self._sources.name), root / "runner" / "opcase" / "schema.binpb"
        build = runpy.run_path(str(root / "proto" / "build_schema.py"))["build"]
        build(root, sources, compiled)
        if version != "editable":
            build_data["force_include"] |= {
                str(compiled): "opcase/schema.binpb",
                str(root / "cases"): "opcase/bundled_cases",
                str(sources / "opcase"): "opcase/include/opcase",
            }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._sources.cleanup()
