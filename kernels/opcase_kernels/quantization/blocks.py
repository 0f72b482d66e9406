"""Codes, and the blocks of a matrix that share a scale. A block size of 0 is the whole axis."""

import ml_dtypes
import numpy as np

import opcase
from opcase_kernels.common import Array, Shape

INTEGER_CODES = ("int8", "uint8", "int4", "uint4")
MX_CODES = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
FNUZ_CODES = ("float8_e4m3fnuz", "float8_e5m2fnuz")
# The codes that are centred on zero, and so need no zero point.
SYMMETRIC_CODES = ("int8", "int4", *MX_CODES, *FNUZ_CODES)
SCALES = ("float32", "float16", "bfloat16", "float8_e8m0fnu", "float8_e4m3fn")


def limits(dtype: str) -> tuple[float, float]:
    """The least and the greatest finite value of a type of codes."""
    describe = ml_dtypes.iinfo if dtype in INTEGER_CODES else ml_dtypes.finfo
    info = describe(getattr(ml_dtypes, dtype, dtype))
    return float(info.min), float(info.max)


def count(length: str, block: str) -> str:
    """An expression for the number of blocks along an axis. The last may be short."""
    return f"ceil({length} / {block}) if {block} > 0 else 1"


def spread(per_block: Array, shape: Shape, block: Shape) -> Array:
    """Each block's value at each of its elements."""
    rows, cols = (np.arange(n) // (size or max(n, 1)) for n, size in zip(shape, block, strict=True))
    return per_block[rows[:, None], cols]


def largest(x: Array, block: Shape) -> Array:
    """The largest magnitude in each block."""
    sizes = np.abs(x)
    for axis, size in enumerate(block):
        if size:
            sizes = np.maximum.reduceat(sizes, np.arange(0, x.shape[axis], size), axis)
        else:
            sizes = sizes.max(axis, keepdims=True, initial=0)
    return sizes


def codes(x: Array, scale: Array, block: Shape, dtype: str, zero: Array | None = None) -> Array:
    """x / scale, saturated. A float code is left unrounded, and is judged as a rounding of that."""
    scale = spread(scale, x.shape, block)
    ratio = np.where(scale == 0, 0, x / np.where(scale == 0, 1, scale))
    if dtype in INTEGER_CODES:
        ratio = np.rint(ratio) + (0 if zero is None else spread(zero, x.shape, block))
    return np.clip(ratio, *limits(dtype))


def values(q: Array, scale: Array, block: Shape, zero: Array | None = None) -> Array:
    """What codes stand for."""
    centred = q if zero is None else q - spread(zero, q.shape, block)
    scaled: Array = centred.astype(scale.dtype) * spread(scale, q.shape, block)
    return scaled


def random_scales(rng: opcase.Rng, shape: Shape) -> Array:
    """Over a few powers of two, so that another block's scale does not fit."""
    return np.ldexp(rng.uniform(1, 2, shape), rng.integers(-6, -2, shape))


def random_codes(rng: opcase.Rng, shape: Shape, dtype: str) -> Array:
    """Over the whole of a small range, and the upper powers of two of a large one."""
    least, greatest = limits(dtype)
    if dtype in INTEGER_CODES:
        return rng.integers(int(least), int(greatest) + 1, shape)
    return np.ldexp(rng.uniform(least, greatest, shape), -rng.integers(0, 4, shape))
