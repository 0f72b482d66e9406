"""Sparse attention loads slot 0 of the cache for each index of -1 and masks only the score. Where
that unused slot holds NaN, its zero weight does not cancel it, and every padded row is NaN.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/57158"


def reference(q, cache, indices):
    """The cache's rows serve as both keys and values."""
    if q.ndim != 3 or not q.numel() or cache.shape[1:] != q.shape[2:]:
        raise ValueError("q is [tokens, heads, dim] and not empty, and cache is [slots, dim]")
    if indices.ndim != 2 or len(indices) != len(q):
        raise ValueError("indices is [tokens, picks]")
    if ((indices < -1) | (indices >= len(cache))).any() or not (indices >= 0).any(1).all():
        raise ValueError("an index is a slot or -1, and each token has a slot")
    out = []
    for query, picks in zip(q, indices, strict=False):
        rows = cache[picks[picks >= 0].long()]
        out.append((query @ rows.T * q.shape[2] ** -0.5).softmax(-1) @ rows)
    return torch.stack(out)


def _attend(q, cache, indices, clear_padding):
    padding = indices < 0
    rows = cache[indices.long().clamp(min=0)].float()
    if clear_padding:
        rows = rows.masked_fill(padding[..., None], 0)
    scores = q.float() @ rows.mT * q.shape[2] ** -0.5
    return (scores.masked_fill(padding[:, None], -torch.inf).softmax(-1) @ rows).to(q.dtype)


def wrong(q, cache, indices):
    return _attend(q, cache, indices, clear_padding=False)


def right(q, cache, indices):
    return _attend(q, cache, indices, clear_padding=True)


def example():
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(4, 4, 32, generator=rng).bfloat16()
    cache = torch.randn(128, 32, generator=rng).bfloat16()
    indices = 1 + torch.rand(4, 127, generator=rng).topk(16).indices.int()
    indices[1, 10:] = indices[3, 5:] = -1
    return q, cache, indices


def trigger():
    q, cache, indices = example()
    cache[0] = torch.nan
    return q, cache, indices
