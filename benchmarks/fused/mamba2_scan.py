"""Mamba-2's selective scan, with a skip connection and a float32 state in and out.

x is (batch, head, time, channel), and the heads share b and c.
"""

from functools import partial

import torch
import torch.nn.functional as F
from parts import (
    BRAIN,
    FLOATS,
    SINGLE,
    Problem,
    blocks,
    fast_exp,
    mma,
    normal,
    spill,
    widen,
    with_bugs,
)


def make_inputs(dtype):
    x, dt = normal(dtype, 2, 3, 61, 16), normal(dtype, 2, 3, 61, std=0.7, mean=-3)
    b, c = normal(dtype, 2, 1, 61, 24), normal(dtype, 2, 1, 61, 24)
    log_rate, skip = torch.rand(3) * 2 - 0.7, torch.rand(3)
    return x, dt, log_rate, b, c, skip, 0.3 * torch.randn(2, 3, 24, 16)


def reference(x, dt, log_rate, b, c, skip, h):
    dt = F.softplus(widen(dt))
    keep = torch.exp(-log_rate.exp()[:, None] * dt)[..., None, None]
    written = widen(b)[..., None] * (dt[..., None] * widen(x))[..., None, :]
    history = []
    for keep_now, written_now in zip(keep.unbind(2), written.unbind(2), strict=True):
        h = keep_now * h + written_now
        history.append(h)
    y = (widen(c)[..., None] * torch.stack(history, 2)).sum(-2)
    return (y + skip[:, None, None] * widen(x)).to(x.dtype), h


def state_space_dual(x, dt, log_rate, b, c, skip, h, size=32, exp=torch.exp, bug=None):
    """Masked attention inside a chunk, and a recurrence from one chunk to the next."""
    dtype, ys = x.dtype, []
    rate = log_rate.exp()[:, None]
    # log(1 + e**x) is e**x only far below zero.
    cutoff = -2.75 if bug == "softplus_shortcut_too_early" else -torch.inf
    dt = torch.where(dt < cutoff, widen(dt).exp(), F.softplus(widen(dt)))
    for t in blocks(x.shape[2], size):
        xs, bs, cs, steps = x[:, :, t], b[:, :, t], c[:, :, t], dt[:, :, t]
        fallen = (-rate * steps).cumsum(-1)
        if bug == "cumulative_decay_in_16_bits":
            fallen = spill(fallen, dtype)
        # Above the diagonal the exponent is positive and could overflow.
        between = exp((fallen[..., :, None] - fallen[..., None, :]).clamp(max=0)).tril()
        mixing = mma(cs, bs.mT, dtype) * between * steps[..., None, :]
        y = mma(mixing, xs, dtype) + mma(cs, h, dtype) * exp(fallen)[..., None]
        ys.append(y + skip[:, None, None] * widen(xs))
        end = fallen[..., -1:]
        if bug == "padding_decays_state":
            end = end - rate * steps[..., -1:] * (size - steps.shape[-1])
        weighted = widen(bs) * (exp(end - fallen) * steps)[..., None]
        h = h * exp(end)[..., None] + mma(weighted.mT, xs, dtype)
    return torch.cat(ys, 2).to(dtype), h


PROBLEM = Problem(
    name="mamba2_scan",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "dual_form_32": state_space_dual,
        "dual_form_8_base_2": partial(state_space_dual, size=8, exp=fast_exp),
    },
    wrong=with_bugs(
        state_space_dual,
        "softplus_shortcut_too_early",
        "cumulative_decay_in_16_bits",
        "padding_decays_state",
    ),
    left_out={"cumulative_decay_in_16_bits": SINGLE + BRAIN},
)
