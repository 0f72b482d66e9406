"""Causal attention walks the key tiles from the right, and a fully masked tile leaves 0 as a row's
running maximum. Where all the row's scores are far below 0, they underflow and the output is zero.
"""

import torch

ADDRESS = "https://github.com/Dao-AILab/flash-attention/issues/2082"

TILE = 128


def reference(q, k, v):
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2]:
        raise ValueError("q is [heads, queries, dim], and k and v are [heads, keys, dim]")
    if not q.numel() or q.shape[1] > k.shape[1]:
        raise ValueError("the queries are the last of the keys, one or more")
    scores = q @ k.mT * q.shape[2] ** -0.5
    seen = torch.ones(scores.shape[1:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v


def _attend(q, k, v, keep_stand_in):
    keys = k.shape[1]
    last = torch.arange(keys - q.shape[1], keys)[:, None]
    top = torch.full((*q.shape[:2], 1), -torch.inf)
    total, out = torch.zeros_like(top), torch.zeros(q.shape)
    for start in reversed(range(0, keys, TILE)):
        tile = slice(start, start + TILE)
        scores = q.float() @ k[:, tile].float().mT * q.shape[2] ** -0.5
        scores = scores.masked_fill(torch.arange(keys)[tile] > last, -torch.inf)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        shift = new_top.masked_fill(new_top.isneginf(), 0)
        weights, carry = (scores - shift).exp(), (top - shift).exp()
        total = total * carry + weights.sum(-1, keepdim=True)
        out = out * carry + weights @ v[:, tile].float()
        top = shift if keep_stand_in else new_top
    return (out / total.masked_fill(total == 0, 1)).to(q.dtype)


def wrong(q, k, v):
    return _attend(q, k, v, keep_stand_in=True)


def right(q, k, v):
    return _attend(q, k, v, keep_stand_in=False)


def example():
    rng = torch.Generator().manual_seed(0)
    return tuple(torch.randn(2, n, 32, generator=rng).bfloat16() for n in (88, 448, 448))


def trigger():
    q, k, v = example()
    q[1] += 5.5
    k[1] -= 5.5
    return q, k, v
