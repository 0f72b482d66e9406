"""What a compiled kernel or a saved file can depend on, as lines of text.

surface.txt is this script's output, and each line of short_cases.txt is a digest and its case.
At a release, add the new lines to those files. Never change or remove one.
"""

import ctypes
import hashlib
import tempfile
from pathlib import Path

import opcase
from opcase import schema
from opcase.native import abi


def c_layouts():
    for structure in (abi.Tensor, abi.Param, abi.Call, abi.Kernel, abi.Library):
        for name, kind in structure._fields_:
            offset = getattr(structure, name).offset
            yield f"C {structure.__name__}.{name} has {ctypes.sizeof(kind)} bytes at {offset}"


def schema_fields(message, prefix=""):
    """By their paths from Node, since only those show in a case file."""
    for field in message.fields:
        yield f"field {prefix}{field.name} = {field.number}, of type {field.type}"
        if field.message_type and field.name not in ("variant", "output"):
            yield from schema_fields(field.message_type, f"{prefix}{field.name}.")


def surface():
    node = schema.node_class().DESCRIPTOR
    return sorted({*c_layouts(), *schema_fields(node)})


def digest_of(case_text):
    """Of the inputs of all of a case's points."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.prototxt").write_text(case_text)
        for case in opcase.load(folder):
            for name, values in case.inputs().items():
                if values is not None:
                    digest.update(f"{case.name} {name} {values.dtype} {values.shape}".encode())
                    # What an op derives with exp or log may differ in float64's last bits.
                    narrower = {"float64": "float32", "complex128": "complex64"}
                    dtype = narrower.get(values.dtype.name, values.dtype)
                    digest.update(values.astype(dtype).tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    print("\n".join(surface()))
