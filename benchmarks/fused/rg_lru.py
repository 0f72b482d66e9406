"""Griffin's gated linear recurrence over packed documents, with four gradients."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import BRAIN, SINGLE, Problem, blocks, fast_exp, normal, spill, widen, with_bugs

SHARPNESS = 8
FLOOR = 1e-10  # keeps the slope of the square root finite


def make_inputs(dtype):
    x, gate_x, gate_a = (normal(dtype, 2, 83, 40) for _ in range(3))
    starts = torch.zeros(2, 83, dtype=torch.bool)
    starts[:, 0] = starts[0, 21] = starts[1, 70] = True
    return x, gate_x, gate_a, normal(dtype, 40, std=1.2, mean=-6), starts


def reference(x, gate_x, gate_a, rate, starts):
    log_a = -SHARPNESS * F.softplus(widen(rate), threshold=40) * widen(gate_a).sigmoid()
    gain = (FLOOR - torch.expm1(2 * log_a)).sqrt().masked_fill(starts[..., None], 1)
    a = log_a.exp().masked_fill(starts[..., None], 0)
    b = gain * widen(gate_x).sigmoid() * widen(x)
    h, states = 0, []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=False):
        h = a_t * h + b_t
        states.append(h)
    return torch.stack(states, 1).to(x.dtype)


def serial_scan(a, b, state_dtype):
    h, states = 0, []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=False):
        h = spill(a_t * h + b_t, state_dtype)
        states.append(h)
    return torch.stack(states, 1)


def tree_scan(a, b, chunk):
    """Scan each chunk by doubling, and carry the last state to the next."""
    carry, states = 0, []
    for span in blocks(a.shape[1], chunk):
        p, h, reach = a[:, span], b[:, span], 1
        while reach < p.shape[1]:
            h = torch.cat([h[:, :reach], h[:, reach:] + p[:, reach:] * h[:, :-reach]], 1)
            p = torch.cat([p[:, :reach], p[:, reach:] * p[:, :-reach]], 1)
            reach *= 2
        states.append(h + p * carry)
        carry = states[-1][:, -1:]
    return torch.cat(states, 1)


def scan(a, b, chunk, state_dtype):
    return tree_scan(a, b, chunk) if chunk else serial_scan(a, b, state_dtype)


def gates(gate_x, gate_a, rate, starts, bug):
    i, r = widen(gate_x).sigmoid(), widen(gate_a).sigmoid()
    speed = -SHARPNESS * F.softplus(widen(rate), threshold=40)
    a = fast_exp(speed * r).masked_fill(starts[..., None], 0)
    if bug == "decay_stored_in_16_bits":
        a = spill(a, gate_a.dtype)
    gain = (FLOOR - torch.expm1(2 * speed * r)).sqrt().masked_fill(starts[..., None], 1)
    return i, r, speed, a, gain


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate_x, gate_a, rate, starts, chunk, recompute, bug):
        i, _, _, a, gain = gates(gate_x, gate_a, rate, starts, bug)
        state_dtype = x.dtype if bug == "state_in_16_bits" else a.dtype
        y = scan(a, gain * i * widen(x), chunk, state_dtype).to(x.dtype)
        ctx.save_for_backward(x, gate_x, gate_a, rate, starts, y)
        ctx.options = chunk, recompute, bug, state_dtype
        return y

    @staticmethod
    def backward(ctx, dy):
        x, gate_x, gate_a, rate, starts, y = ctx.saved_tensors
        chunk, recompute, bug, state_dtype = ctx.options
        i, r, speed, a, gain = gates(gate_x, gate_a, rate, starts, bug)
        gated = i * widen(x)
        h = scan(a, gain * gated, chunk, state_dtype) if recompute else widen(y)
        following = F.pad(a[:, 1:], (0, 0, 0, 1))
        if bug == "backward_decay_not_shifted":
            following = a
        dh = scan(following.flip(1), widen(dy).flip(1), chunk, state_dtype).flip(1)
        previous = F.pad(h[:, :-1], (0, 0, 1, 0))
        if bug == "backward_drops_state_at_chunk_edge":
            previous[:, 64] = 0
        dlog_a = dh * (a * previous - gated * a * a / gain)
        dx = dh * gain * i
        dgate_x = dh * gain * gated * (-widen(gate_x)).sigmoid()
        dgate_a = dlog_a * speed * r * (-widen(gate_a)).sigmoid()
        drate = -SHARPNESS * widen(rate).sigmoid() * (dlog_a * r).sum(1).sum(0)
        return *(d.to(x.dtype) for d in (dx, dgate_x, dgate_a, drate)), None, None, None, None


def rg_lru(x, gate_x, gate_a, rate, starts, chunk=0, recompute=True, bug=None):
    return Recurrence.apply(x, gate_x, gate_a, rate, starts, chunk, recompute, bug)


PROBLEM = Problem(
    name="rg_lru",
    dtypes=SINGLE + BRAIN,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "serial_with_recomputation": rg_lru,
        "tree_scan": partial(rg_lru, chunk=32),
        "backward_reads_output": partial(rg_lru, chunk=64, recompute=False),
    },
    wrong=with_bugs(
        rg_lru,
        "backward_decay_not_shifted",
        "backward_drops_state_at_chunk_edge",
        "decay_stored_in_16_bits",
        "state_in_16_bits",
    ),
    grad=[0, 1, 2, 3],
    left_out={"decay_stored_in_16_bits": SINGLE, "state_in_16_bits": SINGLE},
)
