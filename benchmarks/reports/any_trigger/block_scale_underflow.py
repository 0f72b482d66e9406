"""A block-quantised matmul for fewer than 32 tokens multiplies the two block scales in float16.
With small activations that product underflows, and whole blocks drop out of the sum.
"""

import torch

ADDRESS = "https://github.com/ikawrakow/ik_llama.cpp/issues/2498"


def reference(x, x_scale, weight, weight_scale):
    for codes, scale in (x, x_scale), (weight, weight_scale):
        if codes.dtype != torch.int8 or codes.ndim != 2 or codes.shape[1] % 32:
            raise ValueError("codes are int8 and [rows, a multiple of 32]")
        if scale.shape != (len(codes), codes.shape[1] // 32) or not scale.isfinite().all():
            raise ValueError("each block of 32 has one finite scale")
    if x.shape[1] != weight.shape[1]:
        raise ValueError("x and weight have the same number of columns")
    activations = x * x_scale.repeat_interleave(32, 1)
    return activations @ (weight * weight_scale.repeat_interleave(32, 1)).T


def _matmul(x, x_scale, weight, weight_scale, half_product):
    out = torch.zeros(len(x), len(weight))
    for block in range(x_scale.shape[1]):
        columns = slice(32 * block, 32 * block + 32)
        scale = x_scale[:, block, None].float() * weight_scale[:, block].float()
        if half_product:
            scale = scale.half().float()
        out += scale * (x[:, columns].float() @ weight[:, columns].float().T)
    return out.to(x_scale.dtype)


def wrong(x, x_scale, weight, weight_scale):
    return _matmul(x, x_scale, weight, weight_scale, half_product=len(x) < 32)


def right(x, x_scale, weight, weight_scale):
    return _matmul(x, x_scale, weight, weight_scale, half_product=False)


def _quantised(rows, spread, rng):
    blocks = spread * torch.randn(rows, 8, 32, generator=rng)
    scale = blocks.abs().amax(2) / 127
    return (blocks / scale[..., None]).round().to(torch.int8).flatten(1), scale.half()


def example():
    rng = torch.Generator().manual_seed(0)
    return *_quantised(4, 1, rng), *_quantised(16, 1, rng)


def trigger():
    rng = torch.Generator().manual_seed(0)
    return *_quantised(4, 1e-3, rng), *_quantised(16, 0.02, rng)
