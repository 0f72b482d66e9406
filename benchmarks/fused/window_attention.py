"""Sliding-window attention with ALiBi and a sink logit a head. Also returns the log-sum-exp."""

from functools import partial

import torch
from parts import HALVES, LN2, Problem, blocks, mma, normal, spill, widen, with_bugs

WINDOW = 40


def make_inputs(dtype):
    q, k, v = (normal(dtype, 4, 90, 32) for _ in "qkv")
    return q, k, v, torch.randn(4), 2 ** -(torch.arange(4.0) * 1.5 + 3.5)


def reference(q, k, v, sinks, slopes):
    heads, length, width = q.shape
    age = torch.arange(length)[:, None] - torch.arange(length)
    logits = torch.einsum("hid,hjd->hij", widen(q), widen(k)) / width**0.5
    logits = logits - slopes[:, None, None] * age
    logits = torch.where((age >= 0) & (age < WINDOW), logits, -torch.inf)
    logits = torch.cat([logits, sinks[:, None, None].expand(heads, length, 1)], -1)
    out = torch.einsum("hij,hjd->hid", logits.softmax(-1)[..., :-1], widen(v))
    return out.to(q.dtype), logits.logsumexp(-1)


def streamed(q, k, v, sinks, slopes, size=32, prescale=False, backwards=False, bug=None):
    """The sink seeds the running maximum, so a fully masked block needs no special case."""
    dtype, (heads, length, width) = q.dtype, q.shape
    factor, slopes = width**-0.5 / LN2, slopes[:, None, None] / LN2
    if prescale:
        q, factor = spill(widen(q) * factor, dtype), 1
    peak = (sinks if bug == "sink_left_in_base_e" else sinks / LN2)[:, None, None]
    peak = peak.expand(heads, length, 1)
    mass, acc = torch.ones_like(peak), 0
    window, index = WINDOW + (bug == "window_one_too_wide"), torch.arange(length)
    for keys in list(blocks(length, size))[:: -1 if backwards else 1]:
        age = index[:, None] - index[keys]
        bias = slopes * age
        if bug == "alibi_from_16_bit_positions":
            bias = spill(slopes * index[:, None], dtype) - spill(slopes * index[keys], dtype)
        logits = mma(q, k[:, keys].mT, dtype) * factor - bias
        logits = torch.where((age >= 0) & (age < window), logits, -torch.inf)
        new_peak = peak.maximum(logits.amax(-1, keepdim=True))
        weights, correction = (logits - new_peak).exp2(), (peak - new_peak).exp2()
        acc = acc * correction + mma(weights, v[:, keys], dtype)
        mass, peak = mass * correction + weights.sum(-1, keepdim=True), new_peak
    return (acc / mass).to(dtype), (peak + mass.log2()).squeeze(-1) * LN2


PROBLEM = Problem(
    name="window_attention",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "oldest_block_first": streamed,
        "newest_block_first": partial(streamed, size=16, backwards=True),
        "query_scaled_once": partial(streamed, size=64, prescale=True),
    },
    wrong=with_bugs(
        streamed, "window_one_too_wide", "sink_left_in_base_e", "alibi_from_16_bit_positions"
    ),
)
