"""Data files that describe their own arrays: .npy, .npz and .safetensors."""

import io
import json
import math
import zipfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from opcase.arrays.dtypes import DTYPES, NAMES, PACKED, Array, numpy_dtype
from opcase.arrays.packing import unpacked
from opcase.arrays.spec import Shape
from opcase.errors import CaseError, suggestion

# The formats' own limits.
_MOST_NPY_HEADER_BYTES = 1 << 14
_MOST_HEADER_BYTES = 100_000_000
_SAFETENSORS_TYPES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class StoredArray(NamedTuple):
    """What a file's header says, so that a false size allocates nothing."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[], Array]

    @property
    def dtype_name(self) -> str | None:
        """NumPy's formats save bfloat16 and most float8 types as plain bytes."""
        if self.dtype.name in NAMES:
            return self.dtype.name
        return "bfloat16" if self.dtype.name == "void16" else None


def from_bytes(raw: Array, dtype: str) -> Array:
    """The elements of a flat run of bytes, in which a type of under eight bits is packed."""
    return unpacked(raw, dtype) if dtype in PACKED else raw.view(numpy_dtype(dtype))


def stored_array(path: Path, key: str, is_key_stated: bool) -> StoredArray | None:
    """None for a file of another kind. One with a single array needs no key."""
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        return None
    try:
        return _READERS[suffix](path, partial(_chosen, path, key, is_key_stated))
    except (CaseError, OSError):
        raise
    except Exception as error:  # a damaged header fails in many ways
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> CaseError:
    return CaseError(f"{path.name} is not a {path.suffix.lower()} file of numbers: {error}")


_Choose = Callable[[Collection[str]], str]


def _chosen(path: Path, key: str, is_key_stated: bool, keys: Collection[str]) -> str:
    if key in keys:
        return key
    if len(keys) == 1 and not is_key_stated:
        return next(iter(keys))
    how = "" if is_key_stated else ", and the tensor has no `key`"
    raise CaseError(f"{path.name} has no array {key!r}{how}{suggestion(key, keys)}")


def _npy(path: Path, choose: _Choose) -> StoredArray:
    return _numpy_array(path, lambda: path.open("rb"), path.stat().st_size)


def _npz(path: Path, choose: _Choose) -> StoredArray:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    member = members[choose(members)]
    return _numpy_array(
        path, lambda: zipfile.Path(path, member.filename).open("rb"), member.file_size
    )


def _numpy_array(path: Path, opened: Callable[[], IO[bytes]], size: int) -> StoredArray:
    npy = np.lib.format
    with opened() as stream:
        head = stream.read(_MOST_NPY_HEADER_BYTES)
    # NumPy saves float8_e5m2 under a name that it cannot read back.
    header = io.BytesIO(head.replace(b"'<f1'", b"'|V1'", 1))
    is_first = npy.read_magic(header) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(header)
    start, length = header.tell(), math.prod(shape) * dtype.itemsize
    if b"'<f1'" in head[:start]:
        dtype = numpy_dtype("float8_e5m2")
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if min(shape, default=0) < 0 or start + length > size:
        raise ValueError("it is cut short")

    def read() -> Array:
        try:
            with opened() as stream:
                stream.read(start)
                flat = np.frombuffer(stream.read(length), dtype)
            return flat.reshape(shape, order="F" if is_fortran else "C")
        except Exception as error:
            raise _unreadable(path, error) from None

    return StoredArray(shape, dtype, read)


def _safetensors(path: Path, choose: _Choose) -> StoredArray:
    """Its own library's NumPy reader has no float8."""
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(_MOST_HEADER_BYTES, path.stat().st_size):
            raise ValueError("its header is longer than the file, or than the format allows")
        header = json.loads(stream.read(length))
    entry = header[choose([key for key in header if key != "__metadata__"])]
    if entry["dtype"] not in _SAFETENSORS_TYPES:
        raise ValueError(f"cases have no dtype {entry['dtype']}")
    shape, dtype = tuple(entry["shape"]), _SAFETENSORS_TYPES[entry["dtype"]]
    start, stop = (8 + length + offset for offset in entry["data_offsets"])
    is_whole = all(
        type(number) is int and number >= 0 for number in (*shape, *entry["data_offsets"])
    )
    if not is_whole or 8 * (stop - start) != DTYPES[dtype].bits * math.prod(shape):
        raise ValueError("its offsets do not fit its shape")
    if stop > path.stat().st_size:
        raise ValueError("it is cut short")

    def read() -> Array:
        raw = np.fromfile(path, np.uint8, stop - start, offset=start)
        return from_bytes(raw, dtype).reshape(shape)

    return StoredArray(shape, numpy_dtype(dtype), read)


_READERS = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors}
