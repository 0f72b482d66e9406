"""An MXFP8 quantiser scales each block of 32 by a power of two. For a block of very small values
the scale is subnormal and acts as zero, so the elements saturate or turn into NaN.
"""

import torch

ADDRESS = "https://github.com/flashinfer-ai/flashinfer/issues/2440"


def reference(x):
    """The elements, rounded to E4M3, and each block's exponent."""
    if x.ndim != 2 or x.shape[1] % 32 or 0 in x.shape or not x.isfinite().all():
        raise ValueError("x is finite, not empty and [rows, a multiple of 32]")
    blocks = x.unflatten(1, (-1, 32))
    top = blocks.abs().amax(2, keepdim=True).double()
    exponent = (top / 448).log2().ceil().clamp(-127, 127)
    codes = (blocks / exponent.exp2()).to(torch.float8_e4m3fn).to(x.dtype)
    return codes.flatten(1), exponent[..., 0].int()


def _quantise(x, flush_scale):
    blocks = x.float().unflatten(1, (-1, 32))
    top = blocks.abs().amax(2, keepdim=True)
    fraction, exponent = top.frexp()
    # 448 is 0.875 * 2 ** 9.
    exponent = torch.where(top > 0, exponent - 9 + (fraction > 0.875), -127).clamp(min=-127)
    inverse = ((127 - exponent).int() << 23).view(torch.float32)
    if flush_scale:
        inverse = inverse.masked_fill((exponent == -127) & (top > 0), torch.inf)
    codes = (blocks * inverse).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)
    return codes.flatten(1), exponent[..., 0].int()


def wrong(x):
    return _quantise(x, flush_scale=True)


def right(x):
    return _quantise(x, flush_scale=False)


def example():
    rng = torch.Generator().manual_seed(0)
    return (torch.randn(16, 128, generator=rng).bfloat16(),)


def trigger():
    return (example()[0] * 1e-36,)
