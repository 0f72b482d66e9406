"""Arrays of any library that follows the array API, so that one verdict serves every device.

NumPy's arrays live on the host, and PyTorch's tensors anywhere. This is the only part of the
verdict that asks which it has.
"""

import math
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from opcase.arrays import dtypes
from opcase.arrays.dtypes import INTEGERS, PARTS, Array
from opcase.arrays.spec import TensorSpec, dense_strides, view_of

# A NumPy array or a PyTorch tensor.
Placed: TypeAlias = Any

# Each block ends in a wait for the device, so a device takes far larger ones than a cache holds.
# Its few float64 temporaries are still small beside a model's tensors.
_BLOCK_ON_A_DEVICE = 1 << 24
# PyTorch spends a few microseconds on every call, which a block must outweigh.
_BLOCK_OF_A_TENSOR = 1 << 17
# Two runs in float64 may add in different orders, and differ by this share of the largest value.
_REORDERING = 2.0**-36
_NUMPYS = (np.ndarray, np.generic)
# The types in which extremes are found faster than a wide copy is made.
_QUICK_ON_HOST = ("float32",)
_QUICK_IN_A_TENSOR = ("float32", "float16", "bfloat16")


def is_on_host(values: Placed) -> bool:
    """Whether they are NumPy's. A tensor in the host's memory is treated as any other tensor."""
    return isinstance(values, _NUMPYS)


def is_in_host_memory(values: Placed) -> bool:
    return is_on_host(values) or values.device.type == "cpu"


def namespace(values: Placed) -> Any:
    """The functions of the array API standard, for a NumPy array or a PyTorch tensor."""
    return _namespace("numpy" if is_on_host(values) else "torch")


@cache
def _namespace(library: str) -> Any:
    # From 2.1 on NumPy follows the standard itself, and is faster without the wrappers.
    if library == "numpy" and np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        return np
    return import_module(f"array_api_compat.{library}")


@cache
def _tensors() -> Any:
    return import_module("opcase.arrays.adapters.torch_tensors")


def to_host(values: Placed) -> Array:
    """NumPy's own arrays are not copied."""
    return np.asarray(values if is_on_host(values) else _tensors().to_host(values))


def plain(values: Placed) -> Placed:
    """A NumPy array without its subclass, so that using it is no step of a traced run."""
    return np.asarray(values) if is_on_host(values) else values


def like(values: Placed, other: Placed) -> Placed:
    """The values in the other's library and on its device, perhaps in the same memory."""
    if is_on_host(other):
        return to_host(values)
    return _tensors().placed(values, other.device)


def dtype_name(values: Placed) -> str:
    if is_on_host(values):
        return dtypes.name_of(values.dtype)
    return str(_tensors().dtype_name(values.dtype))


def size(values: Placed) -> int:
    return math.prod(values.shape)


def widened(values: Placed, *, single: bool = False) -> Placed:
    """A fresh, dense copy in the types that a reference takes. See `dtypes.widened`."""
    if is_on_host(values):
        return dtypes.widened(np.asarray(values), single=single)
    return _tensors().widened(values, single=single)


def narrowed(values: Placed, name: str) -> Placed:
    """Rounded to a dtype; the array itself if it has that dtype."""
    if is_on_host(values):
        return dtypes.narrowed(np.asarray(values), name)
    return values.to(_tensors().dtype_called(name))


def dense_copy(values: Placed) -> Placed:
    return np.array(values, order="C") if is_on_host(values) else _tensors().dense_copy(values)


def is_dense(values: Placed) -> bool:
    """Whether reshaping it gives a view."""
    return bool(values.flags.c_contiguous if is_on_host(values) else values.is_contiguous())


def typed_view(memory: Placed, spec: TensorSpec, offset: int) -> Placed:
    """A tensor's elements, laid over bytes from an offset."""
    if is_on_host(memory):
        return view_of(spec, memory, offset)
    return _tensors().typed_view(memory, spec, offset)


def as_words(memory: Placed) -> Placed:
    """Aligned bytes as int64, if they fill those, since words are copied and compared faster."""
    return memory if memory.nbytes % 8 else memory.view(namespace(memory).int64)


def fill(memory: Placed, pattern: bytes) -> None:
    """Repeats one, two, four or eight bytes over a flat array of integers."""
    if len(pattern) > memory.itemsize or memory.itemsize == 1:
        memory = memory.view(getattr(namespace(memory), f"int{8 * len(pattern)}"))
    word = pattern * (memory.itemsize // len(pattern))
    memory[...] = int.from_bytes(word, sys.byteorder, signed=True)


def same_bits(first: Placed, second: Placed) -> bool:
    """For two arrays of one dtype, which may lie in different places."""
    if is_on_host(first) or is_on_host(second):
        return dtypes.same_bits(to_host(first), to_host(second))
    return bool(_tensors().same_bits(first, second))


def bits(values: Placed) -> Placed:
    """The same memory as integers, to compare exactly. Complex tensors go to the host."""
    if is_on_host(values) or is_complex(values):
        return dtypes.bits(to_host(values))
    return values.view(getattr(namespace(values), f"int{8 * values.itemsize}"))


def chosen(mask: Placed, first: Placed, second: Placed) -> Placed:
    """`where`, for two arrays of any one dtype. PyTorch has none for its floats of 8 bits."""
    if is_on_host(first) or first.itemsize > 1:
        return namespace(first).where(mask, first, second)
    return namespace(first).where(mask, bits(first), bits(second)).view(first.dtype)


def checksum(values: Placed) -> Placed:
    """It stays on the device, so that taking it is no wait."""
    if is_complex(values) and dtype_name(values) != "complex32":
        return checksum(values.real) + checksum(values.imag)
    # A device sums narrower integers from a copy in int64.
    return (bits(values) if is_on_host(values) else _tensors().words(values)).sum()


def is_whole(values: Placed) -> bool:
    """Whether floats hold no fractions. Such values are likely to be counts, indices or a mask."""
    if not dtypes.is_whole(sample(values, 256)):
        return False
    wide = as_floats(values)
    if is_on_host(wide) or is_complex(wide):
        return dtypes.is_whole(to_host(wide))
    return bool(((wide == wide.round()) | (wide != wide)).all())


def repeated(pattern: Placed, shape: tuple[int, ...]) -> Placed:
    """A flat array, over and over until it fills the shape."""
    count = math.prod(shape)
    if count > size(pattern):
        pattern = namespace(pattern).tile(pattern, (-(-count // size(pattern)),))
    return pattern[:count].reshape(shape)


def as_floats(values: Placed) -> Placed:
    """As float64 or complex128, with no copy if they already are."""
    name = dtype_name(values)
    if name in ("float64", "complex128"):
        return values
    xp, wide = namespace(values), widened(values)
    return xp.astype(wide, xp.float64) if name in INTEGERS else wide


def is_complex(values: Placed) -> bool:
    return dtype_name(values) in PARTS if is_on_host(values) else bool(values.is_complex())


def float_bits(values: Placed) -> Placed:
    """The memory of float64 values, as int64."""
    return values.view(namespace(values).int64)


def from_float_bits(bits: Placed) -> Placed:
    return bits.view(namespace(bits).float64)


def clipped(values: Placed, least: float | None, most: float | None) -> Placed:
    """The standard's `clip`, whose wrappers take several times as long on a small array."""
    return values.clip(least, most)


def window(table: Placed, start: int, shape: tuple[int, ...]) -> Placed:
    """A view of a stretch of a flat array."""
    if is_on_host(table):
        return table[start : start + math.prod(shape)].reshape(shape)
    return table.as_strided(shape, dense_strides(shape), start)


def finite_or_zero(values: Placed) -> Placed:
    """For real values."""
    return namespace(values).nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)


def has_nan(values: Placed) -> bool:
    wide = as_floats(values)
    with np.errstate(all="ignore"):  # a sum is the fastest pass, and is NaN if any term is
        total = wide.sum()
    return bool(total != total) and bool((wide != wide).any())


def largest(values: Placed) -> float:
    """0 if there are none, and NaN if one is."""
    return float(values.max()) if size(values) else 0.0


def peak(values: Placed) -> float:
    """The largest absolute value; 0 if there are none, and NaN if one is."""
    if is_complex(values) or not size(values):
        return largest(abs(as_floats(values)))
    if dtype_name(values) not in (_QUICK_ON_HOST if is_on_host(values) else _QUICK_IN_A_TENSOR):
        values = as_floats(values)
    least, most = (values.min(), values.max()) if is_on_host(values) else values.aminmax()
    return abs(float(namespace(values).maximum(most, -least)))


def largest_finite(values: Placed, ceiling: float = math.inf) -> float:
    """The largest absolute value below the ceiling."""
    xp, flat, found = namespace(values), values.reshape(-1), 0.0
    for block in blocks(flat):
        if not (most := peak(flat[block])) < ceiling:
            sizes = xp.abs(as_floats(flat[block]))
            most = largest(xp.where(sizes < ceiling, sizes, 0.0))
        found = max(found, most)
    return found


def true_along(mask: Placed, axis: int) -> Placed:
    """The positions along an axis at which a mask is true anywhere, in order."""
    xp, others = namespace(mask), tuple(each for each in range(mask.ndim) if each != axis)
    return xp.nonzero(xp.any(mask, axis=others) if others else mask)[0]


def sample(values: Placed, count: int) -> Array:
    """About `count` elements from all over an array, on the host, and perhaps in a wider type."""
    return glimpse(values.reshape(-1)[:: dtypes.sampling_step(size(values), count)])


def glimpse(values: Placed) -> Array:
    """A few values on the host. Teaching NumPy a narrow type would take half a second."""
    is_narrow = not is_on_host(values) and values.itemsize < 4
    return to_host(widened(values, single=True) if is_narrow else values)


def blocks(flat: Placed) -> Iterator[slice]:
    """Stretches of a flat array that are quick to work through, and need little memory."""
    if is_on_host(flat):
        return dtypes.blocks(flat.size)
    length = _BLOCK_OF_A_TENSOR if is_in_host_memory(flat) else _BLOCK_ON_A_DEVICE
    return dtypes.blocks(size(flat), length)


def are_same_special(first: Placed, second: Placed) -> Placed:
    """Where both are NaN, or the same infinity."""
    xp = namespace(first)
    if is_complex(first):  # which part is NaN and which infinite depends on the algorithm
        return ~xp.isfinite(first) & ~xp.isfinite(second)
    return xp.isnan(first) & xp.isnan(second) | xp.isinf(first) & (first == second)


def agree_in_float64(first: Placed, second: Placed) -> bool:
    """Whether two runs in float64 gave the same, apart from the order in which they added."""
    first, second = (as_floats(values).reshape(-1) for values in (first, second))
    xp, room = namespace(first), _REORDERING * largest_finite(first)
    with np.errstate(all="ignore"):
        differences = first - second
        if (most := peak(differences)) < math.inf:
            return most <= room
        return bool(xp.all((xp.abs(differences) <= room) | are_same_special(first, second)))
