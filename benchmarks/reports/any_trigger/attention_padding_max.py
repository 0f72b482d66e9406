"""Attention pads the last tile of keys with zeros and lets their scores into the row maximum.
Where the keys do not fill that tile and all real scores are far below zero, every weight
underflows and the output is NaN.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/ggml-org/llama.cpp/pull/18487"
TILE = 32


def reference(q, k, v, mask):
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or not q.numel() or not k.numel():
        raise ValueError("q is [heads, queries, dim], and k and v are [heads, keys, dim]")
    if q.shape[::2] != k.shape[::2] or mask.shape != (q.shape[1], k.shape[1]):
        raise ValueError("q and k agree on heads and dim, and mask is [queries, keys]")
    if not mask.amax(-1).isfinite().all():
        raise ValueError("the mask is finite or -inf, and each query sees a key")
    return (q @ k.mT * q.shape[2] ** -0.5 + mask).softmax(-1).to(v.dtype) @ v


def _attend(q, k, v, mask, skip_padding):
    keys = k.shape[1]
    # The mask's offset is kept apart, so a large one costs the scores no precision.
    offset = mask.float().amax(-1, keepdim=True)
    scores = q.float() @ k.float().mT * q.shape[2] ** -0.5 + (mask.float() - offset)
    top = scores.amax(-1, keepdim=True)
    if keys % TILE and not skip_padding:
        top = torch.maximum(top, -offset)
    weights = F.pad((scores - top).exp(), (0, -keys % TILE))
    values = F.pad(v.float(), (0, 0, 0, -keys % TILE))
    return (weights @ values / weights.sum(-1, keepdim=True)).to(q.dtype)


def wrong(q, k, v, mask):
    return _attend(q, k, v, mask, skip_padding=False)


def right(q, k, v, mask):
    return _attend(q, k, v, mask, skip_padding=True)


def example():
    rng = torch.Generator().manual_seed(0)
    shapes = (4, 8, 32), (4, 113, 32), (4, 113, 32), (8, 113)
    return tuple((torch.rand(shape, generator=rng) * 2 - 1).half() for shape in shapes)


def trigger():
    q, k, v, mask = example()
    return q, k, v, mask - 500
