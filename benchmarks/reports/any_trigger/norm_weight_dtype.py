"""A fused residual add and RMS norm assumes that the weight has the dtype of the activations. A
float32 weight beside bfloat16 activations is read as bfloat16, which gives garbage.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/48330"


def reference(x, residual, weight, eps):
    if x.ndim != 2 or residual.shape != x.shape or weight.shape != x.shape[1:]:
        raise ValueError("x and residual are [tokens, hidden] and weight is [hidden]")
    if residual.dtype != x.dtype or not len(weight) or not eps > 0:
        raise ValueError("x and residual share a dtype, and hidden and eps are positive")
    total = x + residual
    return (total * (total.square().mean(1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _norm(x, residual, weight, eps):
    total = x.float() + residual.float()
    rms = ((total * total).sum(1, keepdim=True) / x.shape[1] + eps).sqrt()
    return (total / rms * weight.float()).to(x.dtype)


def wrong(x, residual, weight, eps):
    memory = torch.zeros(4 * len(weight), dtype=weight.dtype)
    memory[: len(weight)] = weight
    return _norm(x, residual, memory.view(x.dtype)[: len(weight)], eps)


def right(x, residual, weight, eps):
    return _norm(x, residual, weight, eps)


def example():
    rng = torch.Generator().manual_seed(0)
    x, residual = (torch.randn(8, 64, generator=rng).bfloat16() for _ in range(2))
    return x, residual, (1 + 0.1 * torch.randn(64, generator=rng)).bfloat16(), 1e-6


def trigger():
    x, residual, weight, eps = example()
    return x, residual, weight.float(), eps
