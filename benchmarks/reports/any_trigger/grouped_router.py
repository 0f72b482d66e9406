"""A router picks experts from the best groups only, and rules out the other groups by setting their
scores to 0. Where the correction bias makes the allowed scores negative, the excluded experts win.
"""

import torch

ADDRESS = "https://github.com/sgl-project/sglang/pull/3705"


def reference(logits, bias, groups, top_groups, top_k):
    """The routing weights as a dense [tokens, experts] matrix."""
    if logits.ndim != 2 or bias.shape != logits.shape[1:]:
        raise ValueError("logits is [tokens, experts] and bias is [experts]")
    if not 1 <= top_groups <= groups or len(bias) % groups or len(bias) < 2 * groups:
        raise ValueError("the experts form equal groups of two or more, and some are kept")
    size = len(bias) // groups
    if not 1 <= top_k <= top_groups * size:
        raise ValueError("the kept groups must hold top_k experts")
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(1, (groups, size))
    merit = biased.sort(-1).values[..., -2:].sum(-1)
    group_rank = merit.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    allowed = torch.where(group_rank[..., None] < top_groups, biased, -torch.inf).flatten(1)
    rank = allowed.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    weights = torch.where(rank < top_k, scores, 0)
    return weights / weights.sum(-1, keepdim=True)


def _best(values, count):
    return values.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _route(logits, bias, groups, top_groups, top_k, excluded_score):
    scores = logits.float().sigmoid()
    biased = scores + bias.float()
    merit = biased.unflatten(1, (groups, -1)).topk(2).values.sum(-1)
    dropped = torch.ones_like(merit, dtype=torch.bool).scatter(1, _best(merit, top_groups), False)
    dropped = dropped.repeat_interleave(len(bias) // groups, 1)
    ids = _best(biased.masked_fill(dropped, excluded_score), top_k)
    picked = scores.gather(1, ids)
    picked = picked / picked.sum(-1, keepdim=True)
    return torch.zeros_like(scores).scatter(1, ids, picked).to(logits.dtype)


def wrong(logits, bias, groups, top_groups, top_k):
    return _route(logits, bias, groups, top_groups, top_k, 0.0)


def right(logits, bias, groups, top_groups, top_k):
    return _route(logits, bias, groups, top_groups, top_k, -torch.inf)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(16, 32, generator=rng), torch.rand(32, generator=rng), 4, 2, 4


def trigger():
    logits, bias, *settings = example()
    return logits, bias - 2, *settings
