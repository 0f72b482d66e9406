"""A frozen GELU MLP with a low-rank adapter on its first layer, forward and backward."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from parts import (
    FLOATS,
    SINGLE,
    Problem,
    blocked_mma,
    fast_exp,
    fast_sigmoid,
    lossy_mma,
    mma,
    normal,
    spill,
    widen,
    with_bugs,
)

ALPHA = 16


def make_inputs(dtype):
    w1, w2 = normal(dtype, 40, 96, std=40**-0.5), normal(dtype, 96, 40, std=96**-0.5)
    a, b = normal(dtype, 40, 8, std=40**-0.5), normal(dtype, 8, 96, std=0.004)
    return normal(dtype, 257, 40), w1, w2, a, b


def reference(x, w1, w2, a, b):
    return F.gelu(x @ w1 + (x @ a) @ b * (ALPHA / len(b))) @ w2


def normal_cdf(z):
    return 0.5 + 0.5 * torch.erf(z * math.sqrt(0.5))


def gelu_slope(z, bug):
    if bug == "backward_of_quick_gelu":
        gate = fast_sigmoid(1.702 * z)
        return gate * (1 + 1.702 * z * (1 - gate))
    return normal_cdf(z) + z * fast_exp(-0.5 * z * z) / math.sqrt(math.tau)


class AdaptedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w1, w2, a, b, second_launch, bug):
        dtype, scaling = x.dtype, ALPHA / len(b)
        base, low = mma(x, w1, dtype), mma(x, a, dtype).to(dtype)
        if second_launch:
            # An in-place addmm puts the adapter on top of the stored base product.
            z = spill(spill(base, dtype) + scaling * mma(low, b, dtype), dtype)
        else:
            z = base + scaling * mma(low, b, dtype)
        ctx.save_for_backward(x, w1, w2, a, b, low, z.to(dtype))
        ctx.second_launch, ctx.bug = second_launch, bug
        return blocked_mma(z * normal_cdf(z), w2, dtype, 32).to(dtype)

    @staticmethod
    def backward(ctx, dy):
        x, w1, w2, a, b, low, z = ctx.saved_tensors
        dtype, scaling, bug = x.dtype, ALPHA / len(b), ctx.bug
        dhidden = mma(dy, w2.T, dtype)
        if ctx.second_launch:
            dhidden = spill(dhidden, dtype)
        dz = dhidden * gelu_slope(widen(z), bug)
        dlow = mma(dz, b.T, dtype)
        dx_scaling = 1 if bug == "dx_adapter_unscaled" else scaling
        dx = mma(dz, w1.T, dtype) + dx_scaling * mma(dlow, a.T, dtype)
        tokens = len(x) - len(x) % 64 if bug == "da_skips_partial_tile" else len(x)
        da = scaling * mma(x[:tokens].T, dlow[:tokens], dtype)
        if bug == "db_summed_in_16_bits":
            db = scaling * lossy_mma(low.T, dz, dtype)
        else:
            db = scaling * blocked_mma(low.T, dz, dtype, 64)
        return dx.to(dtype), None, None, da.to(dtype), db.to(dtype), None, None


def adapted_mlp(x, w1, w2, a, b, second_launch=False, bug=None):
    return AdaptedMlp.apply(x, w1, w2, a, b, second_launch, bug)


PROBLEM = Problem(
    name="lora_mlp",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "shared_accumulator": adapted_mlp,
        "adapter_in_second_launch": partial(adapted_mlp, second_launch=True),
    },
    wrong=with_bugs(
        adapted_mlp,
        "backward_of_quick_gelu",
        "dx_adapter_unscaled",
        "da_skips_partial_tile",
        "db_summed_in_16_bits",
    ),
    grad=[0, 3, 4],
    left_out={"db_summed_in_16_bits": SINGLE},
)
