"""RWKV-7's gated output correction is launched over slices of 65,536 tokens. A slice is masked
against its own length but addressed by absolute position, so no token after the first slice is
written.
"""

import torch

ADDRESS = "https://github.com/fla-org/flash-linear-attention/issues/906"
TOKENS_PER_LAUNCH = 65536


def reference(o, r, k, r_k, v, g):
    if r.ndim != 4 or not r.shape == k.shape == v.shape or r_k.shape != r.shape[2:]:
        raise ValueError("r, k and v are [batch, tokens, heads, dim], and r_k is [heads, dim]")
    if not o.shape == g.shape == r.flatten(2).shape:
        raise ValueError("o and g are [batch, tokens, heads * dim]")
    return (o + ((r * k * r_k).sum(-1, keepdim=True) * v).flatten(2)) * g


def _launch(o, r, k, r_k, v, g, mask_by_slice):
    out = torch.zeros_like(o)
    tokens = o.shape[1]
    for first in range(0, tokens, TOKENS_PER_LAUNCH):
        count = min(TOKENS_PER_LAUNCH, tokens - first)
        t = torch.arange(first, first + count)
        t = t[t < (count if mask_by_slice else tokens)]
        bonus = (r[:, t].float() * r_k.float() * k[:, t].float()).sum(-1, keepdim=True)
        corrected = o[:, t].float() + (bonus * v[:, t].float()).flatten(2)
        out[:, t] = (corrected * g[:, t].float()).to(o.dtype)
    return out


def wrong(o, r, k, r_k, v, g):
    return _launch(o, r, k, r_k, v, g, mask_by_slice=True)


def right(o, r, k, r_k, v, g):
    return _launch(o, r, k, r_k, v, g, mask_by_slice=False)


def _inputs(batch, tokens, heads, dim):
    rng = torch.Generator().manual_seed(0)
    o, g = (torch.randn(batch, tokens, heads * dim, generator=rng).bfloat16() for _ in range(2))
    r, k, v = (torch.randn(batch, tokens, heads, dim, generator=rng).bfloat16() for _ in range(3))
    return o, r, k, torch.randn(heads, dim, generator=rng).bfloat16(), v, g


def example():
    return _inputs(2, 64, 2, 16)


def trigger():
    return _inputs(1, 65537, 2, 8)
