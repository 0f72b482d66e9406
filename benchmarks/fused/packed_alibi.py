"""Causal attention over packed sequences, with ALiBi slopes and grouped key heads."""

from functools import partial
from itertools import pairwise

import torch
from parts import HALVES, LN2, Problem, blocks, mma, normal, spill, widen, with_bugs


def make_inputs(dtype):
    q, k, v = normal(dtype, 211, 4, 24), normal(dtype, 211, 2, 24), normal(dtype, 211, 2, 24)
    slopes = (2 ** -torch.tensor([0.5, 2.5, 4.5, 6.5])).to(dtype)
    return q, k, v, slopes, torch.tensor([0, 37, 38, 167, 211], dtype=torch.int32)


def reference(q, k, v, slopes, starts):
    group, out = q.shape[1] // k.shape[1], torch.zeros_like(q)
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    for first, last in pairwise(starts.tolist()):
        qs, ks, vs = (x[first:last].transpose(0, 1) for x in (q, k, v))
        steps = torch.arange(last - first)
        offset = steps - steps[:, None]
        scores = qs @ ks.mT * q.shape[-1] ** -0.5 + slopes[:, None, None] * offset.to(q.dtype)
        weights = scores.masked_fill(offset > 0, -torch.inf).softmax(-1)
        out[first:last] = (weights @ vs).transpose(0, 1)
    return out


def tiles(q, k, v, slopes, first, last, size, bug):
    """Yield one sequence's scores in base 2, with their values, a tile of keys at a time."""
    dtype, rows = q.dtype, torch.arange(first, last)[:, None]
    origin = first - first % 4 if bug == "first_key_rounded_down" else first
    for tile in blocks(last - origin, size):
        at = slice(origin + tile.start, origin + tile.stop)
        columns = torch.arange(at.start, at.stop)
        bias = slopes * (columns - rows)
        if bug == "bias_by_key_position_in_16_bits":
            # A shift of a whole row cancels in the softmax.
            bias = spill(slopes * (columns - first), dtype)
        scores = mma(q[:, first:last], k[:, at].mT, dtype) * (q.shape[-1] ** -0.5 / LN2)
        scores = scores + (bias if bug == "bias_left_in_base_e" else bias / LN2)
        hidden = columns > rows
        if bug == "lone_key_in_last_tile_skipped" and tile.start and len(columns) == 1:
            continue
        yield scores.masked_fill(hidden, -torch.inf), v[:, at]


def online(pieces, dtype):
    peak, total, out = None, 0, 0
    for scores, values in pieces:
        top = scores.amax(-1, keepdim=True)
        old = top if peak is None else peak
        peak = torch.maximum(old, top)
        weights, shrink = torch.exp2(scores - peak), torch.exp2(old - peak)
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * shrink + mma(weights, values, dtype)
    return out / total


def split(pieces, dtype):
    """Each tile writes its own output to a narrow buffer, and a second launch merges them."""
    outs, peaks, totals = [], [], []
    for scores, values in pieces:
        peak = scores.amax(-1, keepdim=True)
        weights = torch.exp2(scores - peak.masked_fill(peak == -torch.inf, 0))
        total = weights.sum(-1, keepdim=True)
        outs.append(spill(mma(weights, values, dtype) / total.clamp_min(1), dtype))
        peaks.append(peak)
        totals.append(total)
    peaks = torch.stack(peaks)
    shares = torch.exp2(peaks - peaks.amax(0)) * torch.stack(totals)
    return (shares * torch.stack(outs)).sum(0) / shares.sum(0)


def attend(q, k, v, slopes, starts, size=32, merge=online, bug=None):
    out, heads = torch.zeros_like(q), torch.arange(q.shape[1])
    owners = heads // (q.shape[1] // k.shape[1])
    slopes = widen(slopes)[:, None, None]
    q, k, v = q.transpose(0, 1), k.transpose(0, 1)[owners], v.transpose(0, 1)[owners]
    for first, last in pairwise(starts.tolist()):
        if last > first:
            pieces = tiles(q, k, v, slopes, first, last, size, bug)
            out[first:last] = merge(pieces, q.dtype).transpose(0, 1).to(q.dtype)
    return out


PROBLEM = Problem(
    name="packed_alibi",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=reference,
    right={"online_softmax": attend, "split_keys": partial(attend, size=48, merge=split)},
    wrong=with_bugs(
        attend,
        "first_key_rounded_down",
        "bias_by_key_position_in_16_bits",
        "bias_left_in_base_e",
        "lone_key_in_last_tile_skipped",
    ),
)
