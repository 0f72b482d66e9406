"""A fused rotary kernel takes the rotary width to be the head size. Where the cos/sin table covers
only part of the head, it rotates every channel and reads beyond the table's row.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/43676"


def reference(x, positions, table):
    """A table row holds the cosines, then the sines."""
    if x.ndim != 3 or table.ndim != 2 or positions.shape != x.shape[:1]:
        raise ValueError("x is [tokens, heads, dim], positions [tokens], table [length, width]")
    width = table.shape[1]
    if width % 2 or not 0 < width <= x.shape[2] or x.shape[2] % 2:
        raise ValueError("the width and the head size are even, and the width fits the head")
    if not ((positions >= 0) & (positions < len(table))).all():
        raise ValueError("a position lies outside the table")
    cos, sin = table[positions.long(), None].to(x.dtype).chunk(2, -1)
    a, b = x[..., :width].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., width:]], -1)


def _rotate(x, positions, table, width):
    half = width // 2
    at = positions.long()[:, None, None] * width + torch.arange(width)
    row = table.float().flatten()[at % max(1, table.numel())]
    cos, sin = row[..., :half], row[..., half:]
    a, b = x[..., :half].float(), x[..., half:width].float()
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., :half] = a * cos - b * sin
    out[..., half:width] = a * sin + b * cos
    return out


def wrong(x, positions, table):
    return _rotate(x, positions, table, x.shape[2])


def right(x, positions, table):
    return _rotate(x, positions, table, table.shape[1])


def _inputs(width):
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(8, 4, 64, generator=rng).bfloat16()
    angles = torch.arange(128)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    table = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
    return x, torch.randint(128, (8,), generator=rng), table


def example():
    return _inputs(64)


def trigger():
    return _inputs(32)
