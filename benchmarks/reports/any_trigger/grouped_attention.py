"""Grouped-query attention reorders its blocks so that neighbours work on different key heads. The
formula uses the group size where it needs the number of key heads. Unless the two are equal, it
can compute some query heads twice and others never.
"""

import torch

ADDRESS = "https://github.com/HazyResearch/HipKittens/pull/22"


def reference(q, k, v):
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[2] != k.shape[2]:
        raise ValueError("q, k and v are [heads, tokens, dim], with k and v alike")
    if k.numel() == 0 or len(q) % len(k):
        raise ValueError("there must be keys, and their heads must divide the query heads")
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    return (q @ k.mT * q.shape[2] ** -0.5).softmax(-1) @ v


def _attend(q, k, v, modulus):
    group = len(q) // len(k)
    out = torch.zeros_like(q)
    for block in range(len(q)):
        head = block % modulus * group + block // modulus
        if head < len(q):
            scores = q[head].float() @ k[head // group].float().T * q.shape[2] ** -0.5
            p = (scores - scores.amax(-1, keepdim=True)).exp()
            out[head] = p @ v[head // group].float() / p.sum(-1, keepdim=True)
    return out


def wrong(q, k, v):
    return _attend(q, k, v, modulus=len(q) // len(k))


def right(q, k, v):
    return _attend(q, k, v, modulus=len(k))


def _inputs(query_heads, key_heads):
    rng = torch.Generator().manual_seed(0)
    counts = query_heads, key_heads, key_heads
    return tuple(torch.randn(heads, 32, 16, generator=rng).bfloat16() for heads in counts)


def example():
    return _inputs(16, 4)


def trigger():
    return _inputs(16, 2)
