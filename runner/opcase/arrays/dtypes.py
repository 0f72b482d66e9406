"""Element types, and conversions to the reference's. A new type is a row of the table."""

import math
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opcase.machine import on_all_cores

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# NumPy has no pair of float16, so kernels get this record.
COMPLEX32 = np.dtype([("real", np.float16), ("imag", np.float16)])

# So many elements fit the processor's cache.
BLOCK = 1 << 15
_BLOCK_OF_A_CAST = 1 << 18
# A wider copy of a larger integer tensor would not fit in memory.
MOST_WIDENED_INTEGERS = 1 << 28
# DLPack's codes, which also tell the kinds of type apart.
_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL = 0, 1, 2, 4, 5, 6


class DType(NamedTuple):
    """All that the runner knows about an element type. Elsewhere a type goes by its name."""

    name: str
    bits: int
    dlpack_code: int
    # Its names in a case file, after "DTYPE_". The last is the one that is written.
    spellings: tuple[str, ...]
    # The module that has a scalar type of this name.
    module: str = "numpy"

    @property
    def part(self) -> "DType":
        """For a complex type, that of its two parts; for any other, itself."""
        return DTYPES[PARTS.get(self.name, self.name)]

    @property
    def group(self) -> int:
        """The fewest elements that fill whole bytes. Above 1, kernels get the type packed."""
        return 8 // math.gcd(self.bits, 8)

    def bytes_for(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def widened_bytes(self, count: int) -> int:
        """What `widened` makes of that many elements."""
        if self.name == "bool" or (self.name in INTEGERS and count > MOST_WIDENED_INTEGERS):
            return self.bytes_for(count)
        return count * (16 if self.name in PARTS else 8)


_TABLE = (
    DType("float16", 16, _FLOAT, ("HALF",)),
    DType("bfloat16", 16, _BFLOAT, ("BFLOAT16",), "ml_dtypes"),
    DType("float32", 32, _FLOAT, ("FLOAT",)),
    DType("float64", 64, _FLOAT, ("DOUBLE",)),
    DType("float8_e4m3fn", 8, 10, ("FLOAT8_E4M3FN",), "ml_dtypes"),
    DType("float8_e5m2", 8, 12, ("FLOAT8_E5M2",), "ml_dtypes"),
    DType("float8_e8m0fnu", 8, 14, ("FLOAT8_E8M0FNU",), "ml_dtypes"),
    DType("float8_e4m3fnuz", 8, 11, ("FLOAT8_E4M3FNUZ",), "ml_dtypes"),
    DType("float8_e5m2fnuz", 8, 13, ("FLOAT8_E5M2FNUZ",), "ml_dtypes"),
    DType("float8_e4m3b11fnuz", 8, 9, ("FLOAT8_E4M3B11FNUZ",), "ml_dtypes"),
    DType("float6_e2m3fn", 6, 15, ("FLOAT6_E2M3FN",), "ml_dtypes"),
    DType("float6_e3m2fn", 6, 16, ("FLOAT6_E3M2FN",), "ml_dtypes"),
    DType("float4_e2m1fn", 4, 17, ("FLOAT4_E2M1FN",), "ml_dtypes"),
    DType("int4", 4, _INT, ("INT4",), "ml_dtypes"),
    DType("uint4", 4, _UINT, ("UINT4",), "ml_dtypes"),
    DType("complex32", 32, _COMPLEX, ("COMPLEX_HALF",)),
    DType("complex64", 64, _COMPLEX, ("COMPLEX64", "COMPLEX_FLOAT")),
    DType("complex128", 128, _COMPLEX, ("COMPLEX128", "COMPLEX_DOUBLE")),
    DType("bool", 8, _BOOL, ("BOOL",)),
    *(DType(f"int{bits}", bits, _INT, (f"INT{bits}",)) for bits in (8, 16, 32, 64)),
    *(DType(f"uint{bits}", bits, _UINT, (f"UINT{bits}",)) for bits in (8, 16, 32, 64)),
)
DTYPES = {dtype.name: dtype for dtype in _TABLE}
NAMES = tuple(DTYPES)
FROM_SCHEMA = {f"DTYPE_{word}": dtype.name for dtype in _TABLE for word in dtype.spellings}
TO_SCHEMA = {name: schema_name for schema_name, name in FROM_SCHEMA.items()}
INTEGERS = frozenset(d.name for d in _TABLE if d.dlpack_code in (_INT, _UINT, _BOOL))
PARTS = {d.name: f"float{d.bits // 2}" for d in _TABLE if d.dlpack_code == _COMPLEX}
# packing.py has their layout. The floats among them have neither NaN nor infinities.
PACKED = frozenset(d.name for d in _TABLE if d.group > 1)
# These have their one NaN where other types have -0.
WITHOUT_NEGATIVE_ZERO = frozenset(name for name in NAMES if name.endswith("fnuz"))


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "complex32":
        return COMPLEX32
    import_module(DTYPES[name].module)  # which teaches NumPy the name
    return np.dtype(name)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    return "complex32" if dtype == COMPLEX32 else dtype.name


@cache
def float_limits(name: str) -> tuple[float, float, float]:
    """Unit roundoff, smallest positive value and largest finite value of a float type."""
    # Float32 tests ask about this type too, and ml_dtypes 0.7 takes a second to import.
    if name == "bfloat16":
        return 2.0**-8, 2.0**-133, (2 - 2.0**-7) * 2.0**127
    part = DTYPES[name].part
    info = import_module(part.module).finfo(numpy_dtype(part.name))
    return float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)


def integer_limits(name: str) -> tuple[int, int]:
    """The least and the greatest value."""
    info = import_module(DTYPES[name].module).iinfo(numpy_dtype(name))
    return int(info.min), int(info.max)


def every_value(name: str) -> Array:
    """The values of a type of eight bits or fewer, widened, in the order of their codes."""
    return widened(np.arange(2 ** DTYPES[name].bits, dtype=np.uint8).view(numpy_dtype(name)))


def widened(array: Array, *, single: bool = False) -> Array:
    """A fresh copy in the types a reference takes: float64 or float32, their complex, int64."""
    name = name_of(array.dtype)
    if name in INTEGERS:
        is_kept = name == "bool" or array.itemsize == 8 or array.size > MOST_WIDENED_INTEGERS
        return array.astype(array.dtype if is_kept else np.int64, order="C")
    if name not in PARTS:
        return array.astype(np.float32 if single else np.float64, order="C")
    wide = np.empty(array.shape, np.complex64 if single else np.complex128)
    if name == "complex32":
        wide.real, wide.imag = array["real"], array["imag"]
    else:
        wide[...] = array
    return wide


def narrowed(array: Array, name: str) -> Array:
    """The values rounded to a dtype; the array itself if it has that dtype."""
    dtype = numpy_dtype(name)
    if array.dtype == dtype:
        return array
    if array.dtype == COMPLEX32:
        array = widened(array)
    if array.dtype.isbuiltin != 1 and dtype.isbuiltin != 1 and name != "complex32":
        array = widened(array)  # ml_dtypes lacks some casts between its own types
    with np.errstate(all="ignore"):
        if name == "complex32":
            pairs = np.empty(array.shape, COMPLEX32)
            pairs["real"], pairs["imag"] = array.real, array.imag
            return pairs
        return _cast(array if name in PARTS else array.real, dtype)


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """ml_dtypes rounds a float64 in ten times the time that NumPy takes."""
    is_plain = type(array) is np.ndarray and array.flags.c_contiguous
    if array.size <= _BLOCK_OF_A_CAST or not is_plain:
        return array.astype(dtype)
    flat, cast = array.reshape(-1), np.empty(array.size, dtype)

    def fill(block: slice) -> None:
        with np.errstate(all="ignore"):
            cast[block] = flat[block]

    list(on_all_cores(fill, list(blocks(array.size, _BLOCK_OF_A_CAST))))
    return cast.reshape(array.shape)


def bits(array: Array) -> Array:
    """The same memory as unsigned integers (bytes for complex128), to compare or copy exactly."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size <= 8 else f"V{size}")


def same_bits(first: Array, second: Array) -> bool:
    step = 1 << 16
    if first.size <= step:
        return first.tobytes() == second.tobytes()
    first, second = first.reshape(-1), second.reshape(-1)
    return all(first[at].tobytes() == second[at].tobytes() for at in blocks(first.size, step))


def are_equal(first: Array, second: Array) -> Array:
    """Element by element, with NaN equal to NaN."""
    equal = np.asarray(first == second)
    if name_of(first.dtype) in INTEGERS:
        return equal
    return np.asarray(equal | np.isnan(widened(first)) & np.isnan(widened(second)))


def is_whole(values: Array) -> bool:
    """Whether floats hold no fractions. Such values are likely to be counts, indices or a mask."""
    wide = values if values.dtype.kind in "fc" else widened(values)
    return bool(np.array_equal(wide, np.round(wide), equal_nan=True))


def sampling_step(size: int, count: int) -> int:
    """Odd, so that a sample does not keep to one column."""
    return max(size // count, 1) | 1


def blocks(size: int, length: int = BLOCK) -> Iterator[slice]:
    """Stretches of a flat array that fit the cache, so that it needs no large temporaries."""
    return (slice(start, start + length) for start in range(0, size, length))
