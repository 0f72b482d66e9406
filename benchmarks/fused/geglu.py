"""A GEGLU feed-forward layer with the exact GELU, and the gradients of all four inputs."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from parts import (
    FLOATS,
    HALVES,
    SINGLE,
    Problem,
    blocked_mma,
    blocks,
    fast_exp,
    fast_sigmoid,
    lossy_mma,
    mma,
    normal,
    spill,
    widen,
    with_bugs,
)


def make_inputs(dtype):
    gate, up = (normal(dtype, 56, 24, std=24**-0.5) for _ in range(2))
    return normal(dtype, 257, 24), gate, up, normal(dtype, 24, 56, std=56**-0.5)


def reference(x, w_gate, w_up, w_down):
    return F.linear(F.gelu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down)


def normal_cdf(x):
    return 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))


class Geglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w_gate, w_up, w_down, depth, recompute, bug):
        dtype = x.dtype
        gate, up = (blocked_mma(x, w.T, dtype, depth) for w in (w_gate, w_up))
        if not recompute:
            gate, up = spill(gate, dtype), spill(up, dtype)
        saved = () if recompute else (gate.to(dtype), up.to(dtype))
        ctx.save_for_backward(x, w_gate, w_up, w_down, *saved)
        ctx.depth, ctx.bug = depth, bug
        active = gate * normal_cdf(gate)
        if bug == "forward_uses_tanh_gelu":
            active = F.gelu(gate, approximate="tanh")
        return blocked_mma(active * up, w_down.T, dtype, depth).to(dtype)

    @staticmethod
    def backward(ctx, dy):
        x, w_gate, w_up, w_down, *saved = ctx.saved_tensors
        dtype, depth, bug = x.dtype, ctx.depth, ctx.bug
        saved = saved or [blocked_mma(x, w.T, dtype, depth) for w in (w_gate, w_up)]
        gate, up = map(widen, saved)
        cdf = normal_cdf(gate)
        slope = cdf + gate * fast_exp(-0.5 * gate * gate) / math.sqrt(2 * math.pi)
        if bug == "backward_uses_quick_gelu":
            sigmoid = fast_sigmoid(1.702 * gate)
            slope = sigmoid * (1 + 1.702 * gate * (1 - sigmoid))
        dhidden = mma(dy, w_down, dtype)
        dgate, dup = dhidden * up * slope, dhidden * gate * cdf
        dx = blocked_mma(dgate, w_gate, dtype, depth) + blocked_mma(dup, w_up, dtype, depth)

        def over_tokens(left, right):
            return sum(mma(left[at].T, right[at], dtype) for at in blocks(len(x), 4 * depth))

        hidden = gate * cdf * up
        if bug == "dw_down_accumulates_in_16_bits":
            dw_down = lossy_mma(dy.T, hidden, dtype)
        else:
            dw_down = over_tokens(dy, hidden)
        if bug == "dw_up_skips_short_tile":
            dup = dup * (torch.arange(len(x)) < len(x) // depth * depth)[:, None]
        grads = dx, over_tokens(dgate, x), over_tokens(dup, x), dw_down
        return *(each.to(dtype) for each in grads), None, None, None


def geglu(x, w_gate, w_up, w_down, depth=16, recompute=False, bug=None):
    return Geglu.apply(x, w_gate, w_up, w_down, depth, recompute, bug)


PROBLEM = Problem(
    name="geglu",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "projections_saved": geglu,
        "projections_recomputed": partial(geglu, depth=32, recompute=True),
    },
    wrong=with_bugs(
        geglu,
        "forward_uses_tanh_gelu",
        "backward_uses_quick_gelu",
        "dw_down_accumulates_in_16_bits",
        "dw_up_skips_short_tile",
    ),
    grad=[0, 1, 2, 3],
    left_out={"forward_uses_tanh_gelu": HALVES, "dw_down_accumulates_in_16_bits": SINGLE},
)
