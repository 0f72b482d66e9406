"""Tensor data in files beside a case: raw, Zstandard, or in a format that describes its arrays."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opcase.arrays.dtypes import DTYPES, PACKED, Array, narrowed, numpy_dtype
from opcase.arrays.packing import PACKED_FORMS, unpacked
from opcase.arrays.spec import Shape
from opcase.case.array_files import StoredArray, from_bytes, stored_array
from opcase.case.values import check_codes, from_patterns
from opcase.errors import CaseError
from opcase.files import as_path
from opcase.options import Options, byte_size
from opcase.schema import Message

_CONVERT = "save the tensor as .npy, .npz or .safetensors"
_NO_PICKLES = f"opcase never unpickles, since that can run code, so {_CONVERT}"
_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_ZIP = b"PK\x03\x04"


class _Format(NamedTuple):
    """A kind of file that is not read."""

    words: str
    starts: tuple[bytes, ...]
    suffixes: tuple[str, ...]
    advice: str = _CONVERT


# Among those that start alike, the suffix decides, and else the last is taken.
_OTHER_FORMATS = (
    _Format("a PyTorch file", (_ZIP, *_PICKLES), (".pt", ".pth", ".ckpt"), _NO_PICKLES),
    _Format("a pickle", _PICKLES, (".pkl", ".pickle"), _NO_PICKLES),
    _Format("a zip archive, as torch.save and numpy.savez write", (_ZIP,), (".zip",), _NO_PICKLES),
    _Format("in NumPy's format", (b"\x93NUMPY",), (), "give it the suffix .npy"),
    _Format("an HDF5 file", (b"\x89HDF",), (".h5", ".hdf5")),
    _Format("a MATLAB file", (b"MATLAB",), (".mat",)),
    _Format("a GGUF file", (b"GGUF",), (".gguf",)),
    _Format("a gzip file", (b"\x1f\x8b\x08",), (".gz",), "expand it, or use Zstandard"),
    _Format("a Git LFS pointer", (b"version https://git-lfs",), (), "run `git lfs pull`"),
)


def locate(case: Path, name: str, options: Options) -> Path:
    """The data file that a case file names."""
    path = case.parent / as_path(name)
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


def described(case: Path, entry: Message, options: Options) -> StoredArray | None:
    """The array that a tensor's entry names, if its file has a header."""
    path = locate(case, entry.path, options)
    with _reading(entry.path):
        return stored_array(path, entry.key or entry.id, entry.HasField("key"))


def read_data(case: Path, entry: Message, dtype: str, shape: Shape, options: Options) -> Array:
    """A flat array with as many elements as `shape` has."""
    path, wanted = locate(case, entry.path, options), DTYPES[dtype].bytes_for(math.prod(shape))
    if path.suffix.lower() in (".zst", ".npz") and wanted > options.limits.decompressed:
        raise CaseError(
            f"{path.name} would expand to {byte_size(wanted)}, over the limit of "
            f"{byte_size(options.limits.decompressed)} (--max-decompressed)"
        )
    with _reading(entry.path):
        if stored := described(case, entry, options):
            return _read_described(path, stored, dtype, shape)
        if path.suffix.lower() == ".zst":
            return from_bytes(_expand(path, wanted), dtype)
        is_raw = path.stat().st_size == wanted
        # Raw values can begin with any bytes, so a file of the right size needs the suffix too.
        if (known := _known_format(path)) and (not is_raw or path.suffix.lower() in known.suffixes):
            raise CaseError(f"{entry.path} is {known.words}; {known.advice}")
        if not is_raw:
            size = path.stat().st_size
            raise CaseError(f"{entry.path} has {size} bytes, but {wanted} are needed")
        return from_bytes(np.fromfile(path, np.uint8), dtype)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CaseError(f"cannot read the data file {name}: {error.strerror}") from None


def _known_format(path: Path) -> _Format | None:
    with path.open("rb") as stream:
        head = stream.read(32)
    found = [known for known in _OTHER_FORMATS if head.startswith(known.starts)]
    by_suffix = (known for known in found if path.suffix.lower() in known.suffixes)
    return next(by_suffix, found[-1] if found else None)


def _read_described(path: Path, stored: StoredArray, dtype: str, shape: Shape) -> Array:
    if dtype in PACKED:
        return _read_codes(path, stored, dtype, shape).reshape(-1)
    wanted = numpy_dtype(dtype)
    is_bytes = stored.dtype.name.startswith("void") and stored.dtype.itemsize == wanted.itemsize
    as_bytes = is_bytes and wanted.isbuiltin != 1
    if not as_bytes and wanted not in (stored.dtype, stored.dtype.newbyteorder("=")):
        raise CaseError(f"{path.name} holds {stored.dtype.name}, but the tensor is {dtype}")
    if stored.shape not in (shape, (math.prod(shape),)):
        raise CaseError(f"{path.name} has shape {list(stored.shape)}, but {list(shape)} is needed")
    array = stored.read()
    return np.array(array.view(wanted) if as_bytes else array, wanted, order="C").reshape(-1)


def _read_codes(path: Path, stored: StoredArray, dtype: str, shape: Shape) -> Array:
    """Few formats name the packed types, so a file may have their bytes, or their values."""
    shapes, name = (shape, (math.prod(shape),)), stored.dtype.name
    in_bytes = [(*each[:-1], DTYPES[dtype].bytes_for(each[-1])) for each in shapes]
    if name in PACKED_FORMS and stored.shape in in_bytes:
        return unpacked(np.asarray(stored.read()), dtype)
    if stored.shape not in shapes:
        needed = f"{list(shape)} is needed, or {list(in_bytes[0])} packed in uint8"
        raise CaseError(f"{path.name} has shape {list(stored.shape)}, but {needed}")
    if name in (dtype, "void8"):
        return from_patterns(np.asarray(stored.read()).view(np.uint8), dtype)
    if stored.dtype.kind not in "iuf":
        raise CaseError(f"{path.name} holds {name}, but the tensor is {dtype}")
    numbers = np.asarray(stored.read(), np.float64)
    check_codes(numbers, dtype)
    return narrowed(numbers, dtype)


def _expand(path: Path, wanted: int) -> Array:
    import zstandard

    expanded, filled = np.empty(wanted, np.uint8), 0
    try:
        with path.open("rb") as stream:
            # The default refuses the windows of `zstd --long=28` and above.
            expander = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
            reader = expander.stream_reader(stream, read_across_frames=True)
            while filled < wanted and (count := reader.readinto(expanded[filled:].data)):
                filled += count
            if filled < wanted or reader.read(1):
                found = filled if filled < wanted else f"more than {wanted}"
                raise CaseError(f"{path.name} expands to {found} bytes, but {wanted} are needed")
    except zstandard.ZstdError as error:
        raise CaseError(f"{path.name} is not valid Zstandard data: {error}") from None
    return expanded
