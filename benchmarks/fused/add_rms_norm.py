"""A residual add and an RMS norm in one launch, with the gradients of all three inputs."""

from functools import partial

import torch
from parts import FLOATS, SINGLE, Problem, blocks, lossy_sum, normal, spill, widen, with_bugs

EPSILON = 1e-5


def make_inputs(dtype):
    x, residual = normal(dtype, 203, 126, std=0.5), normal(dtype, 203, 126)
    return x, residual, normal(dtype, 126, std=0.2, mean=1)


def reference(x, residual, weight):
    stream = widen(x) + widen(residual)
    y = stream * torch.rsqrt(stream.pow(2).mean(-1, keepdim=True) + EPSILON) * widen(weight)
    return y.to(x.dtype), stream.to(x.dtype)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, rows, round_early, bug):
        dtype, width = x.dtype, x.shape[1]
        stream = widen(x) + widen(residual)
        if round_early:
            stream = spill(stream, dtype)
        lanes = 1 << (width - 1).bit_length() if bug == "mean_over_padded_width" else width
        inverse = ((stream * stream).sum(1, keepdim=True) / lanes + EPSILON).rsqrt()
        unit = spill(stream * inverse, dtype) if round_early else stream * inverse
        stream = stream.to(dtype)
        ctx.save_for_backward(stream, weight, inverse)
        ctx.rows, ctx.bug = rows, bug
        return (unit * widen(weight)).to(dtype), stream

    @staticmethod
    def backward(ctx, dy, dstream):
        stream, weight, inverse = ctx.saved_tensors
        dtype, unit = stream.dtype, widen(stream) * inverse
        dunit, shares = widen(dy) * widen(weight), widen(dy) * unit
        along = widen(dy) if ctx.bug == "projection_ignores_weight" else dunit
        dx = (dunit - unit * (along * unit).mean(1, keepdim=True)) * inverse + widen(dstream)
        if ctx.bug == "dweight_skips_last_row":
            shares = shares[:-1]
        if ctx.bug == "dweight_atomics_in_16_bits":
            dweight = lossy_sum(shares, dtype)
        else:
            # Each program owns some rows, and a second launch adds their partial sums.
            dweight = sum(shares[owned].sum(0) for owned in blocks(len(shares), ctx.rows))
        return dx.to(dtype), dx.to(dtype), dweight.to(dtype), None, None, None


def add_norm(x, residual, weight, rows=16, round_early=False, bug=None):
    return AddNorm.apply(x, residual, weight, rows, round_early, bug)


PROBLEM = Problem(
    name="add_rms_norm",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "sum_kept_in_registers": add_norm,
        "rounded_like_llama": partial(add_norm, rows=64, round_early=True),
    },
    wrong=with_bugs(
        add_norm,
        "mean_over_padded_width",
        "projection_ignores_weight",
        "dweight_skips_last_row",
        "dweight_atomics_in_16_bits",
    ),
    grad=[0, 1, 2],
    left_out={"dweight_atomics_in_16_bits": SINGLE},
)
