"""Sinkhorn steps in the log domain, which turn scores into a transport plan over live columns."""

import math
from functools import partial

import torch
from parts import LN2, SINGLE, Problem, blocks, normal, spill, widen, with_bugs

TEMPERATURE = 0.25
STEPS = 6


def make_inputs(dtype):
    return normal(dtype, 3, 45, 58), torch.rand(3, 58) < 0.8


def reference(scores, live):
    """Each row aims at a mass of 1, and the live columns share that mass equally."""
    dead = ~live[:, None]
    logits = (widen(scores) / TEMPERATURE).masked_fill(dead, -torch.inf)
    mass = math.log(scores.shape[1]) - live.sum(-1).to(logits.dtype).log()[:, None, None]
    v = torch.zeros_like(logits[:, :1])
    for _ in range(STEPS):
        u = -(logits + v).logsumexp(2, keepdim=True)
        v = (mass - (logits + u).logsumexp(1, keepdim=True)).masked_fill(dead, 0)
    return (logits + u + v).exp().masked_fill(dead, 0).to(scores.dtype)


def log2_sum(x, size, online):
    """A log-sum-exp in base 2 over the last axis, whose tiles may be wholly masked."""
    lowest = torch.finfo(x.dtype).min
    peak = torch.full_like(x[..., 0], lowest) if online else x.amax(-1).clamp_min(lowest)
    total = 0
    for at in blocks(x.shape[-1], size):
        old, peak = peak, torch.maximum(peak, x[..., at].amax(-1))
        total = total * torch.exp2(old - peak) + torch.exp2(x[..., at] - peak[..., None]).sum(-1)
    return peak + total.log2()


def transport(scores, live, size=16, online=True, last_is_softmax=False, bug=None):
    dtype, rows = scores.dtype, scores.shape[1]
    raw = widen(scores) * (1 / (TEMPERATURE * LN2))
    logits = torch.where(live[:, None], raw, -torch.inf)
    counts = live.sum(-1, keepdim=True).to(raw.dtype)
    if bug == "count_of_first_batch":
        counts = counts[:1]
    mass, v = rows / counts, torch.zeros_like(raw[:, 0])
    for step in range(STEPS):
        source = raw if bug == "first_step_ignores_mask" and step == 0 else logits
        u = -log2_sum(source + v[:, None], size, online)
        columns = (logits + u[..., None]).mT
        v = torch.where(live, mass.log2() - log2_sum(columns, size, online), 0)
        if bug == "potentials_in_16_bits":
            u, v = spill(u, dtype), spill(v, dtype)
    if last_is_softmax:
        plan = torch.exp2(columns - columns.amax(-1, keepdim=True)).mT
        plan = plan * (mass[..., None] / plan.sum(1, keepdim=True))
    else:
        plan = torch.exp2(logits + u[..., None] + v[:, None])
    return torch.where(live[:, None], plan, 0).to(dtype)


PROBLEM = Problem(
    name="sinkhorn",
    dtypes=(*SINGLE, torch.float16),
    make_inputs=make_inputs,
    reference=reference,
    right={
        "online_sums": transport,
        "whole_rows_in_registers": partial(transport, size=64, online=False),
        "last_step_as_softmax": partial(transport, size=32, last_is_softmax=True),
    },
    wrong=with_bugs(
        transport,
        "first_step_ignores_mask",
        "count_of_first_batch",
        "potentials_in_16_bits",
    ),
    left_out={"potentials_in_16_bits": SINGLE},
)
