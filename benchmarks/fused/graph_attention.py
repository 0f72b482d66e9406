"""A graph attention layer: a softmax over each node's incoming edges, and a weighted sum."""

from functools import partial

import torch
import torch.nn.functional as F
from parts import HALVES, Problem, blocks, fast_exp, normal, spill, widen, with_bugs

SLOPE = 0.2


def make_inputs(dtype):
    sources = torch.randint(0, 70, (700,))
    targets = (torch.rand(700) ** 4 * 68).long()  # a few hubs, and nodes that no edge reaches
    left, right = (normal(dtype, 3, 12, std=0.25) for _ in range(2))
    return normal(dtype, 70, 3, 12, std=0.7, mean=1), left, right, sources, targets


def reference(features, left, right, sources, targets):
    h = widen(features)
    scores = (h * widen(left)).sum(-1)[sources] + (h * widen(right)).sum(-1)[targets]
    scores = F.leaky_relu(scores, SLOPE)
    zeros, spread = h.new_zeros(h.shape[:2]), targets[:, None].expand_as(scores)
    peaks = zeros.scatter_reduce(0, spread, scores, "amax", include_self=False)
    weights = (scores - peaks[targets]).exp()
    weights = weights / zeros.index_add(0, targets, weights)[targets]
    out = torch.zeros_like(h).index_add(0, targets, weights[..., None] * h[sources])
    return out.to(features.dtype)


def neighbours(sources, targets, nodes):
    """A row of sources for each node, and which of its slots are filled."""
    degrees = torch.bincount(targets, minlength=nodes)
    slots = torch.arange(int(degrees.max()))
    edges = ((degrees.cumsum(0) - degrees)[:, None] + slots).clamp_max(len(sources) - 1)
    return sources[targets.argsort(stable=True)][edges], slots < degrees[:, None]


def aggregate(features, left, right, sources, targets, size=32, style="online", bug=None):
    dtype, h = features.dtype, widen(features)
    table, filled = neighbours(sources, targets, len(h))
    if bug == "degree_capped_at_128":
        table, filled = table[:, :128], filled[:, :128]
    sent, received = (torch.einsum("nhd,hd->nh", h, widen(a)) for a in (left, right))
    scores = sent[table] + received[:, None]
    scores = torch.where(scores > 0, scores, scores * (0.01 if bug == "default_slope" else SLOPE))
    scores = scores.masked_fill(~filled[..., None], -torch.inf)
    lowest = torch.finfo(h.dtype).min
    if style == "online":
        peak, total, out = torch.full_like(sent, lowest), 0, 0
        for at in blocks(table.shape[1], size):
            old, peak = peak, torch.maximum(peak, scores[:, at].amax(1))
            weights, shrink = fast_exp(scores[:, at] - peak[:, None]), fast_exp(old - peak)
            total = total * (1 if bug == "total_not_rescaled" else shrink) + weights.sum(1)
            out = out * shrink[..., None] + (weights[..., None] * h[table[:, at]]).sum(1)
        return (out / total.clamp_min(1)[..., None]).to(dtype)
    # An edge softmax writes a narrow buffer, and a sparse product reads it.
    weights = fast_exp(scores - scores.amax(1, keepdim=True).clamp_min(lowest))
    weights = spill(weights / weights.sum(1, keepdim=True).clamp_min(1), dtype)
    out = 0
    for at in blocks(table.shape[1], 1 if bug == "atomics_in_16_bits" else size):
        share = (weights[:, at, :, None] * h[table[:, at]]).sum(1)
        out = out + (spill(share, dtype) if style == "split" else share)
        if bug == "atomics_in_16_bits":
            out = spill(out, dtype)
    return out.to(dtype)


two_launches = partial(aggregate, style="buffered")

PROBLEM = Problem(
    name="graph_attention",
    dtypes=HALVES,
    make_inputs=make_inputs,
    reference=reference,
    right={
        "online_softmax": aggregate,
        "edge_weights_in_a_buffer": two_launches,
        "hubs_split_across_programs": partial(aggregate, size=64, style="split"),
    },
    wrong=with_bugs(aggregate, "degree_capped_at_128", "default_slope", "total_not_rescaled")
    | with_bugs(two_launches, "atomics_in_16_bits"),
)
