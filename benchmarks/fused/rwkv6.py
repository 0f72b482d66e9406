"""RWKV-6 time mixing, with a decay for each token and channel and a float32 final state."""

from functools import partial

import torch
from parts import BRAIN, SINGLE, Problem, blocks, fast_exp, mma, normal, spill, widen, with_bugs


def make_inputs(dtype):
    r, k, v = (normal(dtype, 2, 2, 75, 16, std=0.6) for _ in range(3))
    w = normal(dtype, 2, 2, 75, 16, std=0.5) + torch.linspace(-6, -0.5, 16).to(dtype)
    return r, k, v, w, normal(dtype, 2, 16, std=0.4), normal(torch.float32, 2, 2, 16, 16)


def reference(r, k, v, w, bonus, state):
    dtype = r.dtype
    r, k, v, w, bonus, state = map(widen, (r, k, v, w, bonus, state))
    decay, rows = torch.exp(-torch.exp(w)), []
    for t in range(r.shape[2]):
        outer = k[:, :, t, :, None] * v[:, :, t, None, :]
        rows.append((r[:, :, t, :, None] * (state + bonus[..., None] * outer)).sum(-2))
        state = decay[:, :, t, :, None] * state + outer
    return torch.stack(rows, 2).to(dtype), state


def recurrent(r, k, v, w, bonus, state, bug=None):
    dtype = r.dtype
    r, k, v, w, bonus, state = map(widen, (r, k, v, w, bonus, state))
    decay, rows = fast_exp(-fast_exp(w)), []
    if bug == "decay_stored_in_16_bits":
        decay = spill(decay, dtype)
    for t in range(r.shape[2]):
        rows.append(r[:, :, t, None] @ state)
        state = decay[:, :, t, :, None] * state + k[:, :, t, :, None] * v[:, :, t, None, :]
        if bug == "state_in_16_bits":
            state = spill(state, dtype)
    own = (r * bonus[:, None] * k).sum(-1, keepdim=True) * v
    return (torch.cat(rows, 2) + own).to(dtype), state


def chunked(r, k, v, w, bonus, state, size=16, narrow_update=True, bug=None):
    dtype = r.dtype
    r, k, v, w, bonus, state = map(widen, (r, k, v, w, bonus, state))
    if bug == "bonus_of_first_head":
        bonus = bonus[:1]
    rows = []
    for at in blocks(r.shape[2], size):
        rc, kc, vc, logs = r[:, :, at], k[:, :, at], v[:, :, at], -fast_exp(w[:, :, at])
        steps = torch.arange(rc.shape[2])
        later = (steps[:, None] > steps)[..., None]
        # Summing each span by itself avoids a difference of two large running sums.
        spans = torch.where(later, logs[:, :, :, None], 0).cumsum(2)
        total = logs.cumsum(2)
        between = torch.cat([torch.zeros_like(spans[:, :, :1]), spans[:, :, :-1]], 2)
        before = torch.cat([torch.zeros_like(total[:, :, :1]), total[:, :, :-1]], 2)
        if bug == "carried_state_decays_a_step_early":
            before = total
        scores = (rc[:, :, :, None] * kc[:, :, None] * fast_exp(between) * later).sum(-1)
        scores = scores + torch.diag_embed((rc * bonus[:, None] * kc).sum(-1))
        rows.append(mma(rc * fast_exp(before), state, dtype) + mma(scores, vc, dtype))
        keys = (kc * fast_exp(spans[:, :, -1])).mT
        update = mma(keys, vc, dtype) if narrow_update else keys @ vc
        state = fast_exp(total[:, :, -1, :, None]) * state + update
        if bug == "padding_repeats_last_decay" and len(steps) < size:
            state = state * fast_exp(logs[:, :, -1, :, None] * (size - len(steps)))
    return torch.cat(rows, 2).to(dtype), state


PROBLEM = Problem(
    name="rwkv6",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "state_in_registers": recurrent,
        "chunks_on_tensor_cores": chunked,
        "chunks_with_wide_update": partial(chunked, size=32, narrow_update=False),
    },
    wrong=with_bugs(recurrent, "decay_stored_in_16_bits", "state_in_16_bits")
    | with_bugs(
        chunked,
        "bonus_of_first_head",
        "carried_state_decays_a_step_early",
        "padding_repeats_last_decay",
    ),
    left_out={"decay_stored_in_16_bits": SINGLE, "state_in_16_bits": SINGLE},
)
