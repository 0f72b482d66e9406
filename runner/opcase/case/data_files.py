"""Tensor data in files beside a case: raw, Zstandard or .npy."""

import math
from pathlib import Path

import numpy as np

from opcase.errors import CaseError
from opcase.ops.dtypes import DTYPES, Array, numpy_dtype
from opcase.ops.spec import Shape
from opcase.options import Options, byte_size


def locate(case: Path, name: str, options: Options) -> Path:
    """The data file that a case file names."""
    path = case.parent / name.replace("\\", "/")
    try:
        # In a tree of links, as Bazel builds, the case's real folder is where its link leads.
        folders = (case.parent.resolve(), case.resolve().parent)
        is_inside = any(path.resolve().is_relative_to(folder) for folder in folders)
        if not is_inside and not options.allow_outside_paths:
            raise CaseError(
                f"the data file {name} is outside the case's folder; "
                "--allow-outside-paths permits that"
            )
        if not path.is_file():
            raise CaseError(f"the data file {name} does not exist")
    except (OSError, ValueError, RuntimeError) as error:
        raise CaseError(f"cannot read the data file {name}: {error}") from None
    return path


def read_data(case: Path, name: str, dtype: str, shape: Shape, options: Options) -> Array:
    """A flat array with as many elements as `shape` has."""
    path = locate(case, name, options)
    wanted = DTYPES[dtype].bytes_for(math.prod(shape))
    try:
        if path.suffix.lower() == ".npy":
            return _read_npy(path, dtype, shape)
        if path.suffix.lower() == ".zst":
            return _expand(path, wanted, options.limits.decompressed).view(numpy_dtype(dtype))
        if path.stat().st_size != wanted:
            raise CaseError(f"{name} has {path.stat().st_size} bytes, but {wanted} are needed")
        return np.fromfile(path, np.uint8).view(numpy_dtype(dtype))
    except OSError as error:
        raise CaseError(f"cannot read the data file {name}: {error.strerror}") from None


def _read_npy(path: Path, dtype: str, shape: Shape) -> Array:
    try:
        # Mapping reads the header alone, so a false size allocates nothing.
        array: Array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # a damaged header fails in many ways
        raise CaseError(f"{path.name} is not a .npy file of numbers: {error}") from None
    wanted = numpy_dtype(dtype)
    # .npy has no names for bfloat16 and the float8 types, and saves them as plain bytes.
    as_bytes = array.dtype.kind == "V" and array.nbytes == DTYPES[dtype].bytes_for(array.size)
    if as_bytes and wanted.isbuiltin != 1:
        array = array.view(wanted)
    if array.dtype.newbyteorder("=") != wanted and array.dtype != wanted:
        raise CaseError(f"{path.name} holds {array.dtype.name}, but the tensor is {dtype}")
    if array.shape not in (shape, (math.prod(shape),)):
        raise CaseError(f"{path.name} has shape {list(array.shape)}, but {list(shape)} is needed")
    return np.array(array, wanted, order="C").reshape(-1)


def _expand(path: Path, wanted: int, limit: int) -> Array:
    import zstandard

    if wanted > limit:
        raise CaseError(
            f"{path.name} would expand to {byte_size(wanted)}, over the limit of "
            f"{byte_size(limit)} (--max-decompressed)"
        )
    expanded, filled = np.empty(wanted, np.uint8), 0
    try:
        with path.open("rb") as stream:
            reader = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
            while filled < wanted and (count := reader.readinto(expanded[filled:].data)):
                filled += count
            if filled < wanted or reader.read(1):
                found = filled if filled < wanted else f"more than {wanted}"
                raise CaseError(f"{path.name} expands to {found} bytes, but {wanted} are needed")
    except zstandard.ZstdError as error:
        raise CaseError(f"{path.name} is not valid Zstandard data: {error}") from None
    return expanded
