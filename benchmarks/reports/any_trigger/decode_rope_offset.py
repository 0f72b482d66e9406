"""A decode kernel applies rotary embeddings itself, and always places the query at the last key.
Where the caller gives the query another position, that position is ignored.
"""

import torch

ADDRESS = "https://github.com/flashinfer-ai/flashinfer/pull/847"


def _angles(positions, dim):
    return positions.double()[..., None] * 1e4 ** (-torch.arange(0, dim, 2).double() / dim)


def reference(q, k, v, q_positions=None):
    if q.ndim != 3 or k.ndim != 4 or k.shape != v.shape or not k.numel():
        raise ValueError("q is [batch, heads, dim], and k and v are [batch, keys, heads, dim]")
    batch, keys, heads, dim = k.shape
    if q.shape != (batch, heads, dim) or dim % 2:
        raise ValueError("q matches k, and dim is even")
    if q_positions is None:
        q_positions = torch.full((batch,), keys - 1)
    if q_positions.shape != (batch,) or q_positions.min() < 0:
        raise ValueError("each query has one position, which is not negative")

    def rotate(x, positions):
        angles = _angles(positions, dim).repeat(1, 2)[:, None]
        turned = torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
        return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)

    scores = torch.einsum("bhd,bthd->bht", rotate(q, q_positions), rotate(k, torch.arange(keys)))
    return torch.einsum("bht,bthd->bhd", (scores * dim**-0.5).softmax(-1), v)


def _rope(x, positions):
    angles = _angles(positions, x.shape[-1])[:, None]
    cos, sin = angles.cos().float(), angles.sin().float()
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _decode(q, k, v, q_positions):
    batch, keys, _, dim = k.shape
    if q_positions is None:
        q_positions = torch.full((batch,), keys - 1)
    scores = (_rope(q, q_positions)[:, None] * _rope(k, torch.arange(keys))).sum(-1, keepdim=True)
    return ((scores * dim**-0.5).softmax(1) * v.float()).sum(1).to(q.dtype)


def wrong(q, k, v, q_positions=None):
    return _decode(q, k, v, None)


def right(q, k, v, q_positions=None):
    return _decode(q, k, v, q_positions)


def example():
    rng = torch.Generator().manual_seed(0)
    q = torch.randn(3, 4, 32, generator=rng).half()
    k, v = (torch.randn(3, 54, 4, 32, generator=rng).half() for _ in range(2))
    return q, k, v


def trigger():
    return *example(), torch.tensor([60, 128, 75], dtype=torch.int32)
