"""Between text and binary cases, bit for bit or not at all."""

import filecmp
import os
import shutil
from pathlib import Path

import numpy as np

from opcase.case.data_files import locate
from opcase.case.nodes import all_tensors, data_field, unknown_numbers
from opcase.case.source import CaseFile
from opcase.case.text import parse_text
from opcase.case.writer import text_of
from opcase.errors import CaseError
from opcase.files import as_path
from opcase.options import Options
from opcase.schema import Message
from opcase.writing import case_kind, check_replaceable, replacing, write_bytes

# float32's bit patterns.
_WITHOUT_SIGN = 0x7FFFFFFF
_INFINITY = 0x7F800000
_USUAL_NAN = 0x7FC00000


def convert(source: Path, target: Path, options: Options, *, overwrite: bool) -> list[Path]:
    """Write a case in the form that `target`'s suffix asks for. Returns the files written.

    In another folder it gets copies of its data files. Nothing is written unless all can be.
    """
    case = CaseFile(str(source), options.limits)
    copies = {}
    if source.parent.resolve() != target.parent.resolve():
        copies = _data_to_copy(case, target.parent, options)
        _repoint(case, target.parent)
    content = _content(case, binary=target.suffix.lower() == ".pb")
    kind = case_kind(overwrite)
    for path in (target, *copies):
        check_replaceable(path, kind)
    for copy, original in copies.items():
        with original.open("rb") as data, replacing(copy, kind) as stream:
            shutil.copyfileobj(data, stream)
    write_bytes(target, content, kind)
    return [target, *copies]


def _data_to_copy(case: CaseFile, folder: Path, options: Options) -> dict[Path, Path]:
    """For each data file that the new folder lacks, the original."""
    copies = {}
    for tensor in all_tensors(case.node):
        if data_field(tensor) == "path" and not _leaves_folder(tensor.path):
            original = locate(case.path, tensor.path, options)
            if not os.access(original, os.R_OK):
                raise CaseError(f"cannot read the data file {tensor.path}")
            copy = folder / as_path(tensor.path)
            if not (copy.is_file() and filecmp.cmp(original, copy, shallow=False)):
                copies[copy] = original
    return copies


def _leaves_folder(name: str) -> bool:
    path = as_path(name)
    return path.is_absolute() or ".." in path.parts


def _repoint(case: CaseFile, folder: Path) -> None:
    """Make the paths of what is not copied lead from the new folder to the same files."""

    def moved(name: str) -> str:
        if os.path.isabs(name):
            return name
        named = case.path.parent / as_path(name)
        return os.path.relpath(named.resolve(), folder.resolve())

    case.node.reuse[:] = [moved(name) for name in case.node.reuse]
    for tensor in all_tensors(case.node):
        if _leaves_folder(tensor.path):
            tensor.path = moved(tensor.path)


def _content(case: CaseFile, *, binary: bool) -> bytes:
    node = case.node
    if unknown := [name for name, _ in unknown_numbers(node)]:
        raise CaseError(
            f"converting would drop what the schema does not know: {', '.join(unknown[:8])}; "
            "--proto adds a fork's fields"
        )
    if binary:
        return bytes(node.SerializeToString())
    for tensor in all_tensors(node):
        _keep_nan_bits(tensor)
    text = text_of(node)
    read_back = parse_text(text.decode(), case.limits.depth)
    if read_back.SerializeToString() != node.SerializeToString():
        raise CaseError("text cannot hold one of its values bit for bit, such as a NaN's payload")
    return text


def _keep_nan_bits(tensor: Message) -> None:
    """Text has one spelling of NaN, so float32 values with any other NaN become bit patterns."""
    is_float32 = tensor.dtype == tensor.DESCRIPTOR.fields_by_name["dtype"].default_value
    if is_float32 and data_field(tensor) == "value_f":
        # Reading the field would pass through double, which changes a signalling NaN.
        alone = type(tensor)()
        alone.CopyFrom(tensor)
        for field, _ in alone.ListFields():
            if field.name != "value_f":
                alone.ClearField(field.name)
        patterns = np.frombuffer(alone.SerializeToString()[-4 * len(tensor.value_f) :], "<u4")
        if (((patterns & _WITHOUT_SIGN) > _INFINITY) & (patterns != _USUAL_NAN)).any():
            tensor.ClearField("value_f")
            tensor.value_h.extend(f"{pattern:08x}" for pattern in patterns.tolist())
