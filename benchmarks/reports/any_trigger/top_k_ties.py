"""A top-k sampler accepts a token if fewer than k tokens are more likely. Where probabilities tie
at the cut, every tied token passes, so it draws from more than k. The lower index should win.
"""

import torch

ADDRESS = "https://github.com/flashinfer-ai/flashinfer/pull/3774"


def reference(probs, k):
    """The distribution that the sampler draws from."""
    if probs.ndim != 2 or not 1 <= k <= probs.shape[1]:
        raise ValueError("probs is [batch, vocab] and k is from 1 to vocab")
    if not ((probs >= 0) & (probs <= 1)).all() or not (probs > 0).any(1).all():
        raise ValueError("probabilities lie in [0, 1] and no row is all zero")
    rank = probs.argsort(dim=1, descending=True, stable=True).argsort(1)
    kept = torch.where(rank < k, probs, 0)
    return kept / kept.sum(1, keepdim=True)


def _filter(probs, k, break_ties):
    p = probs.float()
    cut = p.topk(k).values[:, -1:]
    above, tied = p > cut, p == cut
    if break_ties:
        tied &= tied.cumsum(1) <= k - above.sum(1, keepdim=True)
    kept = p * (above | tied)
    return (kept / kept.sum(1, keepdim=True)).to(probs.dtype)


def wrong(probs, k):
    return _filter(probs, k, break_ties=False)


def right(probs, k):
    return _filter(probs, k, break_ties=True)


def example():
    rng = torch.Generator().manual_seed(0)
    probs = torch.rand(8, 111, generator=rng)
    return probs / probs.sum(1, keepdim=True), 10


def trigger():
    probs, k = example()
    order = probs.argsort(1, descending=True)
    return probs.scatter(1, order[:, k : k + 1], probs.gather(1, order[:, k - 1 : k])), k
