"""A matmul over routed experts narrows its activations to float16 tiles. An activation beyond 65504
becomes infinite there, although the product fits the output's dtype.
"""

import torch

ADDRESS = "https://github.com/ggml-org/llama.cpp/pull/26223"


def reference(x, weights, ids):
    if x.ndim != 2 or weights.ndim != 3 or weights.shape[2] != x.shape[1]:
        raise ValueError("x is [tokens, in] and weights is [experts, out, in]")
    if ids.ndim != 2 or len(ids) != len(x) or ((ids < 0) | (ids >= len(weights))).any():
        raise ValueError("ids is [tokens, picks] and names experts")
    return torch.einsum("tpoi,ti->tpo", weights[ids.long()], x)


def _matmul(x, weights, ids, tile_dtype):
    out = torch.zeros(*ids.shape, weights.shape[1])
    for expert, weight in enumerate(weights):
        token, pick = (ids == expert).nonzero(as_tuple=True)
        out[token, pick] = x[token].to(tile_dtype).float() @ weight.float().T
    return out.to(x.dtype)


def wrong(x, weights, ids):
    return _matmul(x, weights, ids, torch.float16)


def right(x, weights, ids):
    return _matmul(x, weights, ids, torch.float32)


def example():
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(32, 64, generator=rng).bfloat16()
    weights = (torch.randn(4, 16, 64, generator=rng) / 8).bfloat16()
    return x, weights, torch.rand(32, 4, generator=rng).topk(2).indices.int()


def trigger():
    x, weights, ids = example()
    x[5, 20] = 1e5
    return x, weights, ids
