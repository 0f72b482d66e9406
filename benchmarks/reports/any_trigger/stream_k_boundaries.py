"""A quantized matrix product shares its work out in steps of 128 values, counted from the start of
all the work and not of each tile. Where the inner size is not a multiple of 128, the shares
overlap and some blocks are added twice.
"""

from itertools import pairwise

import torch

ADDRESS = "https://github.com/ggml-org/llama.cpp/pull/8311"
BLOCK = 32
STEP = 4
TILE = 16
WORKERS = 6


def reference(x, codes, scales):
    if x.ndim != 2 or codes.ndim != 2 or x.shape[1] != codes.shape[1] or not codes.numel():
        raise ValueError("x is [tokens, inner] and codes is [out, inner]")
    if codes.shape[1] % BLOCK or scales.shape != (len(codes), codes.shape[1] // BLOCK):
        raise ValueError("there is one scale for each whole block of 32 codes")
    return x @ (codes.to(x.dtype) * scales.to(x.dtype).repeat_interleave(BLOCK, 1)).T


def _matmul(x, codes, scales, align_in_tile):
    weight = (codes.float().unflatten(1, (-1, BLOCK)) * scales.float()[..., None]).flatten(1)
    blocks = scales.shape[1]
    total = -(-len(codes) // TILE) * blocks
    cuts = [worker * total // WORKERS for worker in range(WORKERS)]
    cuts = [cut - (cut % blocks if align_in_tile else cut) % STEP for cut in cuts]
    out = torch.zeros(len(x), len(codes))
    for at, stop in pairwise([*cuts, total]):
        while at < stop:
            tile, first = divmod(at, blocks)
            count = min(stop - at, blocks - first)
            # A worker always runs whole steps.
            inner = slice(first * BLOCK, (first + -(-count // STEP) * STEP) * BLOCK)
            rows = slice(tile * TILE, (tile + 1) * TILE)
            out[:, rows] += x[:, inner].float() @ weight[rows, inner].T
            at += count
    return out.to(x.dtype)


def wrong(x, codes, scales):
    return _matmul(x, codes, scales, align_in_tile=False)


def right(x, codes, scales):
    return _matmul(x, codes, scales, align_in_tile=True)


def _inputs(inner):
    rng = torch.Generator().manual_seed(0)
    codes = torch.randint(-127, 128, (64, inner), generator=rng, dtype=torch.int8)
    scales = (torch.rand(64, inner // BLOCK, generator=rng) + 0.5) / 1024
    return torch.randn(16, inner, generator=rng), codes, scales


def example():
    return _inputs(256)


def trigger():
    return _inputs(320)
