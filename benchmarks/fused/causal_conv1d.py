"""A depthwise causal convolution and SiLU, with the gradients of the input, taps and bias."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import (
    FLOATS,
    SINGLE,
    Problem,
    blocks,
    fast_sigmoid,
    lossy_sum,
    normal,
    spill,
    widen,
    with_bugs,
)

CHUNK = 64


def make_inputs(dtype):
    return normal(dtype, 2, 24, 141), normal(dtype, 24, 4, std=0.5), normal(dtype, 24, std=0.3)


def reference(x, taps, bias):
    y = F.conv1d(x, taps[:, None], bias, padding=taps.shape[1] - 1, groups=len(taps))
    return F.silu(y[..., : x.shape[-1]])


def windows(x, width):
    """For each time, the last `width` inputs, oldest first."""
    return F.pad(widen(x), (width - 1, 0)).unfold(-1, width, 1)


class ConvSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, taps, bias, recompute, bug):
        z = (windows(x, taps.shape[1]) * widen(taps)[:, None]).sum(-1) + widen(bias)[:, None]
        # Recomputing in the backward pass gives the same values as keeping them wide.
        z = z if recompute else spill(z, x.dtype)
        ctx.save_for_backward(x, taps, z)
        ctx.recompute, ctx.bug = recompute, bug
        return (z * fast_sigmoid(z)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, taps, z = ctx.saved_tensors
        dtype, length, width, bug = x.dtype, x.shape[-1], taps.shape[1], ctx.bug
        gate = fast_sigmoid(z)
        dz = widen(dy) * gate * (1 + z * (1 - gate))
        dz = dz if ctx.recompute else spill(dz, dtype)
        ahead = F.pad(dz, (0, width - 1)).unfold(-1, width, 1) * widen(taps).flip(1)[:, None]
        if bug == "backward_halo_one_short":
            ahead[:, :, CHUNK - 1 :: CHUNK, -1] = 0
        shares = dz[..., None] * windows(x, width)
        stop = length - length % 4 if bug == "dtaps_skips_vector_remainder" else length
        dtaps = sum(shares[:, :, t].sum(2) for t in blocks(stop, CHUNK)).sum(0)
        dbias = dz.sum((0, 2))
        if bug == "dbias_summed_in_16_bits":
            dbias = lossy_sum(dz.mT.flatten(0, 1), dtype)
        return ahead.sum(-1).to(dtype), dtaps.to(dtype), dbias.to(dtype), None, None


def conv_silu(x, taps, bias, recompute=True, bug=None):
    return ConvSilu.apply(x, taps, bias, recompute, bug)


PROBLEM = Problem(
    name="causal_conv1d",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={"recomputed": conv_silu, "preactivation_saved": partial(conv_silu, recompute=False)},
    wrong=with_bugs(
        conv_silu,
        "backward_halo_one_short",
        "dtaps_skips_vector_remainder",
        "dbias_summed_in_16_bits",
    ),
    grad=[0, 1, 2],
    left_out={"dbias_summed_in_16_bits": SINGLE},
)
