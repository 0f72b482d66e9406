"""A linear layer with 4-bit weights, two to a byte, and a scale and a zero point for each group."""

from functools import partial

import torch
from parts import HALVES, Problem, blocks, lossy_mma, mma, normal, spill, widen, with_bugs

GROUP = 32


def make_inputs(dtype):
    packed = torch.randint(256, (144, 72), dtype=torch.uint8)
    zeros = torch.randint(7, 9, (9, 72), dtype=torch.uint8)
    scales = (0.013 + 0.002 * torch.rand(9, 72)).to(dtype)
    return normal(dtype, 13, 288), packed, scales, zeros, normal(dtype, 72, std=0.005)


def unpack(packed):
    return torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1)


def reference(x, packed, scales, zeros, bias):
    levels = unpack(packed).to(x.dtype) - zeros.repeat_interleave(GROUP, 0).to(x.dtype)
    return x @ (levels * scales.repeat_interleave(GROUP, 0)) + bias


def split_k(x, packed, scales, zeros, bias, span=96, spill_splits=False, bug=None):
    """Dequantises to the dtype in registers, and gives each program `span` terms of the sum."""
    dtype, depth = x.dtype, x.shape[1]
    group = scale_group = torch.arange(depth) // GROUP
    if bug == "scale_advances_a_row_late":
        scale_group = (torch.arange(depth) - 1).clamp(min=0) // GROUP
    weight = (unpack(packed).int() - zeros[group].int()) * widen(scales[scale_group])
    if bug == "packed_half_accumulator":
        return (lossy_mma(x, weight, dtype) + widen(bias)).to(dtype)
    splits = [mma(x[:, k], weight[k], dtype) for k in blocks(depth, span)]
    if spill_splits:
        splits = [spill(each, dtype) for each in splits]
    copies = len(splits) if bug == "bias_in_every_split" else 1
    return (sum(splits) + copies * widen(bias)).to(dtype)


def scale_after_product(x, packed, scales, zeros, bias):
    """Multiplies by the raw codes, and takes the zero point out through the sum of x."""
    codes, acc = unpack(packed), widen(bias)
    for group, k in enumerate(blocks(x.shape[1], GROUP)):
        offset = widen(x[:, k]).sum(1, keepdim=True) * zeros[group]
        acc = acc + (mma(x[:, k], codes[k], x.dtype) - offset) * widen(scales[group])
    return acc.to(x.dtype)


PROBLEM = Problem(
    name="int4_gemm",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "float32_workspace": split_k,
        "16_bit_workspace": partial(split_k, span=64, spill_splits=True),
        "scale_after_product": scale_after_product,
    },
    wrong=with_bugs(
        split_k, "scale_advances_a_row_late", "packed_half_accumulator", "bias_in_every_split"
    ),
)
