"""A tiled linear layer stores whole tiles without a bounds mask. Where the number of output
features is not a multiple of the tile, the last tile of a row spills onto the start of the next.
"""

import torch

ADDRESS = "https://github.com/Dao-AILab/flash-attention/issues/2789"
TILE = 32


def reference(x, weight, bias):
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1]:
        raise ValueError("x is [rows, in] and weight is [out, in]")
    if bias.shape != weight.shape[:1] or not weight.numel():
        raise ValueError("bias is [out], and weight is not empty")
    return x @ weight.T + bias


def _linear(x, weight, bias, mask_store):
    rows, features = len(x), len(weight)
    memory = torch.zeros(rows * features + TILE)
    for start in range(0, features, TILE):
        cols = torch.arange(start, start + TILE)
        if mask_store:
            cols = cols[cols < features]
        # Loads wrap around, so they stay in bounds.
        tile = x.float() @ weight[cols % features].float().T + bias[cols % features].float()
        if mask_store:
            memory[torch.arange(rows)[:, None] * features + cols] = tile
        else:
            for row in reversed(range(rows)):
                memory[row * features + cols] = tile[row]
    return memory[: rows * features].view(rows, features).to(x.dtype)


def wrong(x, weight, bias):
    return _linear(x, weight, bias, mask_store=False)


def right(x, weight, bias):
    return _linear(x, weight, bias, mask_store=True)


def _inputs(rows, features):
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 64, generator=rng)
    weight = torch.randn(features, 64, generator=rng) / 8
    return x.half(), weight.half(), torch.randn(features, generator=rng).half()


def example():
    return _inputs(32, 128)


def trigger():
    return _inputs(33, 100)
