"""Batch norm in training mode followed by a SiLU, with the gradients of all three inputs."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import (
    BRAIN,
    FLOATS,
    SINGLE,
    Problem,
    blocks,
    fast_sigmoid,
    normal,
    spill,
    widen,
    with_bugs,
)

EPSILON = 1e-5


def make_inputs(dtype):
    x = torch.randn(5, 14, 9, 7) * (0.3 + torch.rand(14, 1, 1)) + 4 * torch.randn(14, 1, 1)
    return x.to(dtype), normal(dtype, 14, std=0.2, mean=1), normal(dtype, 14, std=0.3)


def reference(x, weight, bias):
    y = F.batch_norm(widen(x), None, None, widen(weight), widen(bias), training=True, eps=EPSILON)
    return F.silu(y).to(x.dtype)


def to_rows(x):
    return widen(x).permute(0, 2, 3, 1).reshape(-1, x.shape[1])


def from_rows(rows, like):
    batch, channels, height, width = like.shape
    return rows.reshape(batch, height, width, channels).permute(0, 3, 1, 2).to(like.dtype)


def tiled_sum(rows, size):
    return sum(rows[at].sum(0) for at in blocks(len(rows), size))


def two_passes(rows, size, bug):
    mean = tiled_sum(rows, size) / len(rows)
    return mean, tiled_sum((rows - mean).square(), size) / len(rows)


def welford(rows, size, bug):
    count, mean, squares = 0, 0, 0
    for at in blocks(len(rows), size):
        tile = rows[at]
        own = tile.mean(0)
        added = size if bug == "short_tile_weighed_as_full" else len(tile)
        step, share = own - mean, added / (count + added)
        squares = squares + (tile - own).square().sum(0) + step * (count * share) * step
        count, mean = count + added, mean + step * share
    return mean, squares / (count - 1 if bug == "unbiased_variance" else count)


class NormSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, moments, size, two_launches, bug):
        rows = to_rows(x)
        mean, variance = moments(rows, size, bug)
        if bug == "mean_stored_in_16_bits":
            mean = spill(mean, x.dtype)
        inverse = (variance + EPSILON).rsqrt()
        ctx.save_for_backward(x, weight, bias, mean, inverse)
        ctx.options = size, two_launches, bug
        z = (rows - mean) * (inverse * widen(weight)) + widen(bias)
        z = spill(z, x.dtype) if two_launches else z
        return from_rows(z * fast_sigmoid(z), x)

    @staticmethod
    def backward(ctx, dy):
        x, weight, bias, mean, inverse = ctx.saved_tensors
        dtype, (size, two_launches, bug) = x.dtype, ctx.options
        unit = (to_rows(x) - mean) * inverse
        z = unit * widen(weight) + widen(bias)
        z = spill(z, dtype) if two_launches else z
        sigmoid = fast_sigmoid(z)
        dz = to_rows(dy) * sigmoid * (1 + z * (1 - sigmoid))
        dz = spill(dz, dtype) if two_launches else dz
        dweight, dbias = tiled_sum(dz * unit, size), tiled_sum(dz, size)
        shift = tiled_sum(to_rows(dy), size) if bug == "mean_of_dy_taken_before_silu" else dbias
        dx = (dz - (shift + unit * dweight) / len(dz)) * (inverse * widen(weight))
        return from_rows(dx, x), dweight.to(dtype), dbias.to(dtype), None, None, None, None


def norm_silu(x, weight, bias, moments=welford, size=64, two_launches=False, bug=None):
    return NormSilu.apply(x, weight, bias, moments, size, two_launches, bug)


PROBLEM = Problem(
    name="batch_norm_silu",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "welford_in_one_launch": norm_silu,
        "narrow_buffer_before_silu": partial(
            norm_silu, moments=two_passes, size=32, two_launches=True
        ),
    },
    wrong=with_bugs(
        norm_silu,
        "short_tile_weighed_as_full",
        "unbiased_variance",
        "mean_stored_in_16_bits",
        "mean_of_dy_taken_before_silu",
    ),
    grad=[0, 1, 2],
    left_out={"unbiased_variance": BRAIN, "mean_stored_in_16_bits": (*SINGLE, torch.float16)},
)
