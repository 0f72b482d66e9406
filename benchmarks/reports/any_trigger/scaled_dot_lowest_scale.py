"""A block-scaled matrix product decodes a scale byte by shifting it into a float's exponent field.
The byte 0 stands for 2**-127 but decodes to zero, so such blocks drop out of the product.
"""

import torch

ADDRESS = "https://github.com/triton-lang/triton/pull/11737"
BLOCK = 32
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def reference(codes, scales, b):
    """codes holds one FP4 value in each byte."""
    if codes.ndim != 2 or b.ndim != 2 or codes.shape[1] != len(b) or len(b) % BLOCK:
        raise ValueError("codes is [m, k] and b is [k, n], with k a multiple of 32")
    if not codes.numel() or scales.shape != (len(codes), len(b) // BLOCK):
        raise ValueError("there is one scale for each block of 32 codes")
    if codes.min() < 0 or codes.max() > 15 or scales.min() < 0 or scales.max() > 252:
        raise ValueError("a code has four bits, and a scaled code must fit float32")
    values = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES)], dtype=b.dtype)
    a = values[codes.long()] * (scales.to(b.dtype) - 127).exp2().repeat_interleave(BLOCK, 1)
    if not (a.abs() @ b.abs() < 3e38).all():
        raise ValueError("the product must fit float32")
    return a @ b


def _dot(codes, scales, b, decode_lowest):
    bits = scales.int() << 23
    if decode_lowest:
        bits = bits.clamp(min=1 << 22)
    a = torch.tensor(MAGNITUDES)[codes.long() & 7] * torch.where(codes > 7, -1.0, 1.0)
    a = a.unflatten(1, (-1, BLOCK)) * bits.view(torch.float32)[..., None]
    return (a.flatten(1) @ b.float()).to(b.dtype)


def wrong(codes, scales, b):
    return _dot(codes, scales, b, decode_lowest=False)


def right(codes, scales, b):
    return _dot(codes, scales, b, decode_lowest=True)


def example():
    rng = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (16, 64), generator=rng, dtype=torch.uint8)
    scales = torch.randint(124, 130, (16, 2), generator=rng, dtype=torch.uint8)
    return codes, scales, torch.randn(64, 32, generator=rng).bfloat16()


def trigger():
    codes, scales, b = example()
    return codes, torch.zeros_like(scales), b * 2.0**124
