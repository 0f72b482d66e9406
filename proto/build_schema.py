"""Joins each family's params.proto to the case schema, and compiles that to a descriptor set.

A descriptor set loads under any protobuf version, which generated code does not. Installing
runs this; after editing a .proto file, so can `python proto/build_schema.py`.
"""

import re
import shutil
from pathlib import Path

from grpc_tools import protoc

_PLACE = "  // The families' own fields are added here.\n"
_NODE = re.compile(r"^message Node \{\n(.*?)^\}\n", re.MULTILINE | re.DOTALL)


def build(root: Path) -> tuple[Path, Path]:
    """Returns the folder of the whole schema's text, and its descriptor set."""
    package = root / "runner" / "opcase"
    sources, compiled = package / "include", package / "schema.binpb"
    shutil.copytree(root / "proto" / "opcase", sources / "opcase", dirs_exist_ok=True)
    fields, messages = [], []
    for family in sorted(root.glob("kernels/*/*/params.proto")):
        text = family.read_text("utf-8")
        node = _NODE.search(text)
        if node is None:
            raise RuntimeError(f"{family} needs a `message Node` with the fields that it adds")
        fields.append(node[1])
        messages.append(text[node.end() :])
    case, params = sources / "opcase" / "case.proto", sources / "opcase" / "params.proto"
    case.write_text(case.read_text("utf-8").replace(_PLACE, "".join(fields)), "utf-8")
    params.write_text(params.read_text("utf-8") + "".join(messages), "utf-8")
    arguments = [f"-I{sources}", "--include_imports", f"-o{compiled}", "opcase/case.proto"]
    if protoc.main(["protoc", *arguments]) != 0:
        raise RuntimeError("protoc could not compile proto/ with the families' params.proto")
    return sources / "opcase", compiled


if __name__ == "__main__":
    build(Path(__file__).resolve().parents[1])
