"""What a program or a saved file can depend on, as lines of text.

surface.txt is this script's output, and each line of short_cases.txt is a digest and its case.
At a release, add the new lines to those files. Never change or remove one.
"""

import ctypes
import hashlib
import inspect
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import opcase
from opcase import schema
from opcase.call import abi

BIN = Path(sys.executable).parent


def output_of(program, *arguments):
    done = subprocess.run([BIN / program, *arguments], capture_output=True, text=True, check=True)
    return done.stdout


def arguments_of(name, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.kind is not argument.KEYWORD_ONLY:
            yield f"{name} takes {argument.name} at {position}"
        elif argument.default is argument.empty:
            yield f"{name} takes {argument.name}"
        else:
            yield f"{name} takes {argument.name}, optionally"


def python_names():
    for name in opcase.__all__:
        value = getattr(opcase, name)
        yield f"opcase.{name}"
        if inspect.isfunction(value) or name in ("Rng", "TensorSpec", "Verdict"):
            yield from arguments_of(name, value)
        if inspect.isclass(value) and name != "Spec":
            for member in {*vars(value), *getattr(value, "__dataclass_fields__", ())}:
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isfunction(method := getattr(value, member, None)):
                        yield from arguments_of(f"{name}.{member}", method)


def flags():
    listed = output_of("opcase", "--help").partition("examples:")[0]
    for command in re.findall(r"^  ([a-z-]+) ", listed, re.MULTILINE):
        usage = output_of("opcase", command, "--help").partition("examples:")[0]
        found = sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)))
        yield from (f"opcase {command} {flag}" for flag in found)
    for flag in re.findall(r"--opcase-[\w-]+\w", output_of("pytest", "--help")):
        yield f"pytest {flag}"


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
    return sorted({*python_names(), *flags(), *c_layouts(), *schema_fields(node)})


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
