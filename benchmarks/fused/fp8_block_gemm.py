"""An fp8 GEMM with a scale for each 1x128 strip of activations and each 32x128 weight tile."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import HALVES, Problem, blocks, lossy_sum, normal, spill, widen, with_bugs

GROUP, TILE = 128, 32


def expand(scales, rows, shape):
    return scales.repeat_interleave(rows, 0).repeat_interleave(GROUP, 1)[: shape[0], : shape[1]]


def quantise(x, rows):
    scales = F.max_pool2d(x.abs()[None], (rows, GROUP), ceil_mode=True)[0] / 448
    return (x / expand(scales, rows, x.shape)).to(torch.float8_e4m3fn), scales


def make_inputs(dtype):
    x, x_scales = quantise(torch.randn(29, 1568), 1)
    w, w_scales = quantise(torch.randn(72, 1568) * 0.03, TILE)
    return x, x_scales, w, w_scales, normal(dtype, 72, std=0.3)


def reference(x, x_scales, w, w_scales, bias):
    x = widen(x) * expand(x_scales, 1, x.shape)
    w = widen(w) * expand(w_scales, TILE, w.shape)
    return F.linear(x, w, widen(bias)).to(bias.dtype)


def scaled_gemm(x, x_scales, w, w_scales, bias, splits=1, bug=None):
    dtype, x, w = bias.dtype, widen(x), widen(w)
    w_scales = w_scales.repeat_interleave(TILE, 0)[: len(w)]
    groups, terms = list(blocks(x.shape[1], GROUP)), []
    if bug == "short_last_group_dropped":
        groups = groups[: x.shape[1] // GROUP]
    for at, k in enumerate(groups):
        loaded = min(at, len(groups) - 2) if bug == "last_weight_scale_is_stale" else at
        scale = x_scales[:, at, None] * w_scales[:, loaded]
        if bug == "scale_product_in_float16" and dtype != torch.float64:
            scale = spill(scale, torch.float16)
        if bug == "accumulator_in_16_bits":
            terms += [x[:, k][:, j] @ w[:, k][:, j].T * scale for j in blocks(k.stop - k.start, 16)]
        else:
            terms.append(x[:, k] @ w[:, k].T * scale)
    if bug == "accumulator_in_16_bits":
        total = lossy_sum(terms, dtype)
    else:
        total = sum(sum(terms[first::splits]) for first in range(splits))
    return (total + widen(bias)).to(dtype)


def dequantise_first(x, x_scales, w, w_scales, bias):
    """For GPUs without fp8 units. Only the activations' scales wait for the accumulator."""
    x, w = widen(x), spill(widen(w) * expand(w_scales, TILE, w.shape), bias.dtype)
    groups = enumerate(blocks(x.shape[1], GROUP))
    total = sum(x[:, k] @ w[:, k].T * x_scales[:, at, None] for at, k in groups)
    return (total + widen(bias)).to(bias.dtype)


PROBLEM = Problem(
    name="fp8_block_gemm",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "promoted_each_group": scaled_gemm,
        "split_k": partial(scaled_gemm, splits=4),
        "weights_dequantised_first": dequantise_first,
    },
    wrong=with_bugs(
        scaled_gemm,
        "short_last_group_dropped",
        "last_weight_scale_is_stale",
        "scale_product_in_float16",
        "accumulator_in_16_bits",
    ),
)
