"""Element types, by name, and conversions between them and the reference's types."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

# NumPy has no pair of float16, so kernels get this record.
COMPLEX32 = np.dtype([("real", np.float16), ("imag", np.float16)])

FROM_SCHEMA = {
    "DTYPE_HALF": "float16",
    "DTYPE_BFLOAT16": "bfloat16",
    "DTYPE_FLOAT": "float32",
    "DTYPE_DOUBLE": "float64",
    "DTYPE_FLOAT8_E4M3FN": "float8_e4m3fn",
    "DTYPE_FLOAT8_E5M2": "float8_e5m2",
    "DTYPE_FLOAT8_E8M0FNU": "float8_e8m0fnu",
    "DTYPE_COMPLEX_HALF": "complex32",
    "DTYPE_COMPLEX64": "complex64",
    "DTYPE_COMPLEX_FLOAT": "complex64",
    "DTYPE_COMPLEX128": "complex128",
    "DTYPE_COMPLEX_DOUBLE": "complex128",
    "DTYPE_BOOL": "bool",
    **{f"DTYPE_{u}INT{n}": f"{u.lower()}int{n}" for u in ("", "U") for n in (8, 16, 32, 64)},
}
TO_SCHEMA = {name: schema_name for schema_name, name in FROM_SCHEMA.items()}
NAMES = tuple(TO_SCHEMA)
INTEGERS = frozenset(name for name in NAMES if "int" in name or name == "bool")
PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

# A wider copy of a larger integer tensor would not fit in memory.
_MOST_WIDENED_INTEGERS = 1 << 28


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "complex32":
        return COMPLEX32
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    return "complex32" if dtype == COMPLEX32 else dtype.name


@cache
def float_limits(name: str) -> tuple[float, float, float]:
    """Unit roundoff, smallest positive value and largest finite value of a float type."""
    name = PARTS.get(name, name)
    finfo: Any = np.finfo
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        finfo = ml_dtypes.finfo
    info = finfo(numpy_dtype(name))
    return float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)


def widened_itemsize(name: str, count: int) -> int:
    if name == "bool" or (name in INTEGERS and count > _MOST_WIDENED_INTEGERS):
        return numpy_dtype(name).itemsize
    return 16 if name in PARTS else 8


def widened(array: Array, *, single: bool = False) -> Array:
    """A fresh copy in the types a reference takes: float64 or float32, their complex, int64."""
    name = name_of(array.dtype)
    if name in INTEGERS:
        keep = widened_itemsize(name, array.size) == array.itemsize
        return array.astype(array.dtype if keep else np.int64, order="C")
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
    with np.errstate(all="ignore"):
        if name == "complex32":
            pairs = np.empty(array.shape, COMPLEX32)
            pairs["real"], pairs["imag"] = array.real, array.imag
            return pairs
        return (array if name in PARTS else array.real).astype(dtype)


def bits(array: Array) -> Array:
    """The same memory as unsigned integers (bytes for complex128), to compare or copy exactly."""
    size = array.dtype.itemsize
    return array.view(f"u{size}" if size <= 8 else f"V{size}")


def same_bits(first: Array, second: Array) -> bool:
    step = 1 << 16
    if first.size <= step:
        return first.tobytes() == second.tobytes()
    first, second = first.reshape(-1), second.reshape(-1)
    blocks = (slice(start, start + step) for start in range(0, first.size, step))
    return all(first[block].tobytes() == second[block].tobytes() for block in blocks)
