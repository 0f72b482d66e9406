"""A causal prefill kernel lines the first query up with the first key. When a cached prefix makes
the keys longer than the queries, each query misses its most recent keys.
"""

import torch

ADDRESS = "https://github.com/gittensor-ai-lab/sparkinfer/pull/4"


def reference(q, k, v):
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2]:
        raise ValueError("q is [heads, queries, dim], and k and v are [heads, keys, dim]")
    if 0 in q.shape or q.shape[1] > k.shape[1]:
        raise ValueError("nothing is empty, and there are at least as many keys as queries")
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    scores = q @ k.mT / q.shape[2] ** 0.5
    return scores.masked_fill(~seen, -torch.inf).softmax(2) @ v


def _attend(q, k, v, offset):
    scores = q.float() @ k.float().mT * q.shape[2] ** -0.5
    future = torch.arange(k.shape[1]) > torch.arange(q.shape[1])[:, None] + offset
    scores = scores.masked_fill(future, -torch.inf)
    e = (scores - scores.amax(2, keepdim=True)).exp()
    return (e / e.sum(2, keepdim=True) @ v.float()).to(q.dtype)


def wrong(q, k, v):
    return _attend(q, k, v, offset=0)


def right(q, k, v):
    return _attend(q, k, v, offset=k.shape[1] - q.shape[1])


def example():
    rng = torch.Generator().manual_seed(0)
    return tuple(torch.randn(4, 32, 32, generator=rng).half() for _ in range(3))


def trigger():
    q, k, v = example()
    return q[:, -8:].contiguous(), k, v
