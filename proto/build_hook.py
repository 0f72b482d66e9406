"""Build step: compile the schema to a descriptor set, and put the cases in the wheel.

A descriptor set loads under any protobuf version, which generated code does not.
"""

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileSchema(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        compiled = root / "runner" / "opcase" / "schema.binpb"
        arguments = [f"-I{root / 'proto'}", "--include_imports", f"-o{compiled}"]
        if protoc.main(["protoc", *arguments, "opcase/case.proto"]) != 0:
            raise RuntimeError("protoc could not compile proto/opcase/case.proto")
        if version != "editable":
            build_data["force_include"] |= {
                str(compiled): "opcase/schema.binpb",
                str(root / "cases"): "opcase/bundled_cases",
                str(root / "proto" / "opcase"): "opcase/include/opcase",
            }
