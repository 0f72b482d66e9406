"""A linear layer with int8 weights stores the product in the activations' dtype and scales it
afterwards. Large float16 activations overflow there, although the scaled result would fit.
"""

import torch

ADDRESS = "https://github.com/pytorch/ao/pull/1698"


def reference(x, weight, scale):
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1]:
        raise ValueError("x is [tokens, in] and weight is [out, in]")
    if weight.dtype != torch.int8 or scale.shape != weight.shape[:1]:
        raise ValueError("weight is int8 and scale is [out]")
    if not x.isfinite().all() or not scale.isfinite().all():
        raise ValueError("x and scale are finite")
    return x @ (weight.to(x.dtype) * scale[:, None].to(x.dtype)).T


def wrong(x, weight, scale):
    product = (x.float() @ weight.float().T).to(x.dtype)
    return (product.float() * scale.float()).to(x.dtype)


def right(x, weight, scale):
    return (x.float() @ (weight.float().T * scale.float())).to(x.dtype)


def example():
    rng = torch.Generator().manual_seed(0)
    x, weight = torch.randn(8, 128, generator=rng), torch.randn(32, 128, generator=rng) / 10
    scale = weight.abs().amax(1) / 127
    return x.half(), (weight / scale[:, None]).round().to(torch.int8), scale.half()


def trigger():
    x, weight, scale = example()
    x[:, 17] = 1500
    return x, weight, scale
