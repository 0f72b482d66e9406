"""A fused masked softmax loads four columns per lane, but in rows of 64 or fewer keys a lane has
room for only one or two. The other columns drop out of the softmax.
"""

import torch

ADDRESS = "https://github.com/NVIDIA/Megatron-LM/issues/132"


def reference(scores, mask, scale):
    if scores.ndim != 4 or 0 in scores.shape or not scale > 0:
        raise ValueError("scores is [batch, heads, queries, keys] and the scale is positive")
    if mask.dtype != torch.bool or mask.shape != (len(scores), 1, *scores.shape[2:]):
        raise ValueError("mask is boolean and [batch, 1, queries, keys]")
    return (scores * scale).masked_fill(mask, -10000).softmax(-1)


def _softmax(scores, mask, scale, narrow_loads):
    keys = scores.shape[-1]
    slots = max(1, (1 << (keys - 1).bit_length()) // 32)
    load = 1 if narrow_loads and slots < 4 else 4
    x = torch.where(mask, -10000, scores.float() * scale)
    x = x.masked_fill(torch.arange(keys) % load >= slots, -torch.inf)
    e = (x - x.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)).to(scores.dtype)


def wrong(scores, mask, scale):
    return _softmax(scores, mask, scale, narrow_loads=False)


def right(scores, mask, scale):
    return _softmax(scores, mask, scale, narrow_loads=True)


def _inputs(length):
    rng = torch.Generator().manual_seed(0)
    scores = torch.randn(2, 2, length, length, generator=rng).half()
    return scores, torch.rand(2, 1, length, length, generator=rng) < 0.2, 0.5


def example():
    return _inputs(128)


def trigger():
    return _inputs(24)
