"""Sliding-window decode masks its first tile of 32 keys in halves of 16. Where the window starts at
key 15 of a tile, the whole first half is masked, and the oldest key of the window is lost.
"""

import torch

ADDRESS = "https://github.com/tenstorrent/tt-metal/issues/30362"

TILE, FACE = 32, 16


def reference(q, k, v, positions, window):
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2]:
        raise ValueError("q is [batch, heads, dim], and k and v are [batch, keys, dim]")
    if positions.shape != q.shape[:1] or ((positions < 0) | (positions >= k.shape[1])).any():
        raise ValueError("each sequence has one position, inside the cache")
    if window < 1 or not q.numel():
        raise ValueError("the window and q are not empty")
    out = []
    for row, position in enumerate(positions.tolist()):
        span = slice(max(0, position + 1 - window), position + 1)
        out.append((q[row] @ k[row, span].T * q.shape[2] ** -0.5).softmax(-1) @ v[row, span])
    return torch.stack(out)


def _decode(q, k, v, positions, window, fill_face_from):
    start = (positions.long() + 1 - window).clamp(min=0)[:, None]
    keys = torch.arange(k.shape[1])
    face_filled = (start % TILE >= fill_face_from) & (keys < start // TILE * TILE + FACE)
    masked = (keys < start) | face_filled | (keys > positions[:, None])
    scores = q.float() @ k.float().mT * q.shape[2] ** -0.5
    weights = scores.masked_fill(masked[:, None], -torch.inf).softmax(-1)
    return (weights @ v.float().masked_fill(masked[..., None], 0)).to(q.dtype)


def wrong(q, k, v, positions, window):
    return _decode(q, k, v, positions, window, FACE - 1)


def right(q, k, v, positions, window):
    return _decode(q, k, v, positions, window, FACE)


def example():
    rng = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(3, n, 32, generator=rng).bfloat16() for n in (4, 256, 256))
    return q, k, v, torch.tensor([100, 200, 255], dtype=torch.int32), 128


def trigger():
    q, k, v, positions, window = example()
    positions[1] = 206
    return q, k, v, positions, window
