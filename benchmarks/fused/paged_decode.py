"""Split-KV decoding from a paged cache, with capped scores, sinks and a float32 log-sum-exp."""

from functools import partial

import torch
from parts import FLOATS, SINGLE, Problem, blocks, fast_exp, mma, normal, spill, widen, with_bugs

PAGE, CAP = 16, 30.0


def make_inputs(dtype):
    q = normal(dtype, 3, 2, 4, 48, std=1.5)  # sequence, cache head, query in its group, depth
    k, v = normal(dtype, 44, PAGE, 2, 48), normal(dtype, 44, PAGE, 2, 48)
    table = torch.randperm(44)[:42].reshape(3, 14)
    return q, k, v, normal(dtype, 2, 4), table, torch.tensor([219, 37, 128])


def reference(q, k, v, sinks, table, lengths):
    k, v = (widen(cache)[table].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    scores = CAP * torch.tanh(widen(q) @ k.mT * q.shape[-1] ** -0.5 / CAP)
    unused = torch.arange(k.shape[2]) >= lengths[:, None, None, None]
    sinks = widen(sinks).expand(len(q), -1, -1)[..., None]
    scores = torch.cat([scores.masked_fill(unused, -torch.inf), sinks], -1)
    return (scores.softmax(-1)[..., :-1] @ v).to(q.dtype), scores.logsumexp(-1)


def one_split(q, k, v, tile, bug):
    """Online softmax over some of a sequence's keys."""
    top, total, out = widen(q).new_full((1,), -torch.inf), 0, 0
    for span in blocks(k.shape[1], tile):
        scores = mma(q, k[:, span].mT, q.dtype) * q.shape[-1] ** -0.5
        if bug == "cap_by_clamp":
            scores = scores.clamp(-CAP, CAP)
        else:
            scores = CAP * torch.tanh(scores * (1 / CAP))
        higher = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, fade, top = fast_exp(scores - higher), fast_exp(top - higher), higher
        total = total * fade + p.sum(-1, keepdim=True)
        out = out * fade + mma(p, v[:, span], q.dtype)
    return out / total, top + total.log()


def decode(q, k, v, sinks, table, lengths, split=64, tile=32, narrow_partials=False, bug=None):
    dtype, sinks, outputs, logs = q.dtype, widen(sinks)[..., None], [], []
    for query, pages, length in zip(q, table, lengths.tolist(), strict=False):
        if bug == "reads_one_slot_past_the_end":
            length = min(length + 1, -(-length // PAGE) * PAGE)
        keys, values = (cache[pages].flatten(0, 1).transpose(0, 1) for cache in (k, v))
        spans = blocks(length, split)
        found = [one_split(query, keys[:, at], values[:, at], tile, bug) for at in spans]
        # The sink is one more split, whose value is zero.
        copies = len(found) if bug == "sink_counted_in_every_split" else 1
        found += [(torch.zeros_like(widen(query)), sinks)] * copies
        partials, lse = (torch.stack(each) for each in zip(*found, strict=False))
        if narrow_partials:
            partials = spill(partials, dtype)
        if bug == "split_lse_in_16_bits":
            lse = spill(lse, dtype)
        top = lse.amax(0)
        weights = fast_exp(lse - top)
        outputs.append((weights * partials).sum(0) / weights.sum(0))
        logs.append((top + weights.sum(0).log())[..., 0])
    return torch.stack(outputs).to(dtype), torch.stack(logs)


PROBLEM = Problem(
    name="paged_decode",
    dtypes=FLOATS,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "wide_partials": decode,
        "narrow_partials": partial(decode, split=96, tile=PAGE, narrow_partials=True),
    },
    wrong=with_bugs(
        decode,
        "cap_by_clamp",
        "reads_one_slot_past_the_end",
        "sink_counted_in_every_split",
        "split_lse_in_16_bits",
    ),
    left_out={"split_lse_in_16_bits": SINGLE},
)
