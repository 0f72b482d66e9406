"""Paged sliding-window attention masks the scores of keys before the window, but still loads their
values. Where a freed block in the window's first tile holds NaN, zero times NaN spoils the output.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/30887"
TILE = 32


def reference(q, k_cache, v_cache, table, lengths, window):
    if q.ndim != 3 or k_cache.ndim != 4 or not q.numel() or not k_cache.numel():
        raise ValueError("q is [seqs, heads, dim] and a cache is [blocks, block, heads, dim]")
    if k_cache.shape != v_cache.shape or k_cache.shape[2:] != q.shape[1:]:
        raise ValueError("q and the caches agree on heads and dim")
    if table.ndim != 2 or len(table) != len(q) or lengths.shape != q.shape[:1]:
        raise ValueError("each sequence has a row of the table and a length")
    block = k_cache.shape[1]
    if window < 1 or lengths.min() < 1 or lengths.max() > table.shape[1] * block:
        raise ValueError("the window and the lengths are positive, and the lengths fit the table")
    if table.min() < 0 or table.max() >= len(k_cache):
        raise ValueError("the table names blocks of the cache")
    out = []
    for query, blocks, length in zip(q, table.long(), lengths.tolist(), strict=True):
        k, v = (c[blocks].flatten(0, 1)[:length][-window:] for c in (k_cache, v_cache))
        scores = torch.einsum("hd,thd->ht", query, k) * q.shape[2] ** -0.5
        out.append(torch.einsum("ht,thd->hd", scores.softmax(-1), v))
    return torch.stack(out)


def _attend(q, k_cache, v_cache, table, lengths, window, mask_values):
    block = k_cache.shape[1]
    out = torch.empty(q.shape)
    for seq, length in enumerate(lengths.tolist()):
        first = max(length - window, 0)
        at = torch.arange(first // TILE * TILE, length)
        k, v = (c[table[seq, at // block].long(), at % block].float() for c in (k_cache, v_cache))
        before = (at < first)[:, None, None]
        scores = (k * q[seq].float()).sum(-1, keepdim=True) * q.shape[2] ** -0.5
        if mask_values:
            v = v.masked_fill(before, 0)
        out[seq] = (scores.masked_fill(before, -torch.inf).softmax(0) * v).sum(0)
    return out.to(q.dtype)


def wrong(q, k_cache, v_cache, table, lengths, window):
    return _attend(q, k_cache, v_cache, table, lengths, window, mask_values=False)


def right(q, k_cache, v_cache, table, lengths, window):
    return _attend(q, k_cache, v_cache, table, lengths, window, mask_values=True)


def example():
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(3, 4, 32, generator=rng).half()
    k_cache, v_cache = (torch.randn(24, 16, 4, 32, generator=rng).half() for _ in range(2))
    table = torch.randperm(24, generator=rng)[:18].view(3, 6).int()
    return q, k_cache, v_cache, table, torch.tensor([85, 18, 47], dtype=torch.int32), 32


def trigger():
    q, k_cache, v_cache, table, lengths, window = example()
    v_cache[table[0, :3].long()] = torch.nan
    return q, k_cache, v_cache, table, lengths, window
