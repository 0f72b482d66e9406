"""The case schema, loaded from its compiled descriptor set."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from opcase.errors import UsageError

# The schema's classes exist only at run time.
Message = Any

# The newest `format_version` that this release reads.
FORMAT_VERSION = 1
# Our own fields and enum values take numbers that MLU-OPS leaves free: in Node, these alone.
FIRST_ADDED_NUMBER = 1000
ADDED_NODE_NUMBERS = range(2_000_000, 19_000_000)

_node_class: Any = None


def node_class() -> Any:
    if _node_class is None:
        use_forks(())
    return _node_class


def message_class(name: str) -> Any:
    pool = node_class().DESCRIPTOR.file.pool
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"opcase.{name}"))


def enum(name: str) -> Any:
    return node_class().DESCRIPTOR.file.pool.FindEnumTypeByName(f"opcase.{name}")


def enum_name(message: Message, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def is_repeated(field: Any) -> bool:
    # protobuf 7 dropped `label`, and releases before 6.32 lack `is_repeated`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == 3)


def use_forks(protos: Sequence[str]) -> None:
    """Load the schema, adding to Node the fields that the given forks of it have."""
    global _node_class
    compiled = Path(__file__).with_name("schema.binpb").read_bytes()
    *imports, main = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    node = next(message for message in main.message_type if message.name == "Node")
    for index, proto in enumerate(protos):
        files = _compile(Path(proto), f"fork{index}")
        imports += files
        main.dependency.extend(file.name for file in files)
        _adopt_fields(node, files, proto)
    pool: Any = descriptor_pool.DescriptorPool()  # type: ignore[no-untyped-call, unused-ignore]
    for file in (*imports, main):
        pool.Add(file)
    _node_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("opcase.Node"))


def _adopt_fields(node: Message, files: list[Message], proto: str) -> None:
    theirs = [message for file in files for message in file.message_type if message.name == "Node"]
    if not theirs:
        raise UsageError(f"--proto {proto}: it has no message named Node")
    names = {field.name for field in node.field}
    numbers = {field.number: field.name for field in node.field}
    for field in theirs[-1].field:
        if field.name in names:
            continue
        if field.number in numbers:
            raise UsageError(
                f"--proto {proto}: {field.name} has the number {field.number}, "
                f"which belongs to {numbers[field.number]}"
            )
        field.ClearField("oneof_index")
        node.field.append(field)


def _compile(proto: Path, prefix: str) -> list[Message]:
    """The fork's files, moved into a package of their own so that no name clashes with ours."""
    from importlib.util import find_spec
    from tempfile import TemporaryDirectory

    if find_spec("grpc_tools") is None:
        raise UsageError("--proto needs grpcio-tools, which opcase's `proto` extra installs")
    with TemporaryDirectory() as folder:
        compiled = Path(folder, "fork.binpb")
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto.parent}"]
        command += ["--include_imports", f"-o{compiled}", proto.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UsageError(f"--proto {proto} does not compile:\n{done.stderr.strip()}")
        files = list(descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file)
    for file in files:
        file.name = f"{prefix}/{file.name}"
        file.package = f"{prefix}.{file.package}".rstrip(".")
        file.dependency[:] = [f"{prefix}/{name}" for name in file.dependency]
        del file.extension[:]
        messages = list(file.message_type)
        for message in messages:
            messages += message.nested_type
            for field in message.field:
                if field.type_name:
                    field.type_name = f".{prefix}{field.type_name}"
    return files
