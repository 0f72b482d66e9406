"""Signatures and references of the quantised products. Each operand has K as its last axis."""

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS_TO_32, Array, Shape, present
from opcase_kernels.quantization import blocks


def _codes(rng: opcase.Rng, shape: Shape, dtype: str) -> Array:
    """At most 128, so that a product of many fits float16."""
    return np.asarray(
        blocks.random_codes(rng, shape, dtype) / max(blocks.limits(dtype)[1] / 128, 1)
    )


def _spread(per_block: Array, shape: Shape, block: Shape) -> Array:
    """Each block's value at each of its elements. A block size of 0 is the whole axis."""
    xp = opcase.namespace(per_block)
    for axis, (length, size) in enumerate(zip(shape, block, strict=True)):
        per_block = xp.take(per_block, xp.arange(length) // (size or max(length, 1)), axis=axis)
    return per_block


def _scaled(codes: Array, scale: Array, block: Shape) -> Array:
    xp = opcase.namespace(codes)
    values: Array = xp.astype(codes, scale.dtype, copy=False) * _spread(scale, codes.shape, block)
    return values


@opcase.op(
    inputs={
        "a": Tensor("A[M, K]", data=lambda rng, shape, A: _codes(rng, shape, A)),
        "b": Tensor("B[N, K]", data=lambda rng, shape, B: _codes(rng, shape, B)),
        "a_scale": Tensor("S[m_blocks, k_blocks]", data=blocks.random_scales),
        "b_scale": Tensor("S[n_blocks, k_blocks]", data=blocks.random_scales),
        "global_scale": Tensor("float32[]?", data=blocks.random_scales),
        "bias": "F[N]?",
    },
    outputs={"y": "F[M, N]"},
    dtypes={
        "A": blocks.SYMMETRIC_CODES,
        "B": blocks.SYMMETRIC_CODES,
        "S": blocks.SCALES,
        "F": FLOATS_TO_32,
    },
    derived={f"{n}_blocks": blocks.count(n.upper(), f"block_{n}") for n in "mnk"},
    defaults={"B": lambda A: A, "M": 5, "N": 16, "K": 96},
    where=["block_m >= 0 and block_n >= 0 and block_k >= 0"],
    opt_in=["block_m", "block_n", "block_k"],
    work="2 * M * N * K",
    portable=True,
)
def scaled_matmul(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    global_scale: Array | None,
    bias: Array | None,
    *,
    block_m: int = 1,
    block_n: int = 1,
    block_k: int = 0,
) -> Array:
    """y = global_scale * (a * a_scale) (b * b_scale)ᵀ + bias.

    a has a scale for each block_m by block_k elements, and b for each block_n by block_k, where 0
    is the whole axis. So (0, 0, 0) is per tensor, (1, 1, 0) per row, (1, 128, 128) DeepSeek's FP8,
    (1, 1, 32) MX and (1, 1, 16) NVFP4, whose global_scale is the product of its operands' own.
    """
    a = _scaled(a, a_scale, (block_m, block_k))
    y: Array = a @ _scaled(b, b_scale, (block_n, block_k)).T
    y = y if global_scale is None else y * global_scale
    return y if bias is None else y + bias


@opcase.op(
    inputs={
        "x": "F[M, K]",
        "w": "W[N, K]",
        "scale": Tensor("F[groups, N]", data=blocks.random_scales),
        "zero_point": "W[groups, N]?",
    },
    outputs={"y": "F[M, N]"},
    dtypes={"F": FLOATS_TO_32, "W": ("uint4", "int4")},
    derived={"groups": blocks.count("K", "group_size")},
    defaults={"M": 5, "N": 16, "K": 96},
    where=["group_size >= 0"],
    opt_in=["group_size"],
    work="2 * M * N * K",
    portable=True,
)
def int4_matmul(
    x: Array,
    w: Array,
    scale: Array,
    zero_point: Array | None,
    *,
    group_size: int = 32,
    spec: opcase.Spec,
) -> Array:
    """y = x ((w - zero_point) * scale)ᵀ, with a scale for each group_size weights along K.

    A group_size of 0 is all of K, and the last group may be short. Without zero points, that of
    uint4 is 8 and that of int4 is 0.
    """
    xp, group = opcase.namespace(x), (1, group_size)
    if zero_point is None:
        zero_point = xp.full(scale.shape, 8 if present(spec, "w").dtype == "uint4" else 0)
    y: Array = x @ _scaled(w - _spread(zero_point.T, w.shape, group), scale.T, group).T
    return y
