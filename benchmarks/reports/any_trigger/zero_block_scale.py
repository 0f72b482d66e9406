"""An FP8 activation quantiser divides each block by a scale taken from its largest magnitude. A
block of zeros has a scale of zero and comes out as NaN.
"""

import torch

ADDRESS = "https://github.com/huggingface/kernels-community/pull/680"


def reference(x, block):
    """The scaled elements, before the cast to FP8, and the scales."""
    if x.ndim != 2 or 0 in x.shape or block < 1 or x.shape[1] % block:
        raise ValueError("x is [rows, a multiple of block] and not empty")
    if not x.isfinite().all():
        raise ValueError("x is finite")
    blocks = x.unflatten(1, (-1, block)).to(torch.promote_types(x.dtype, torch.float32))
    scale = (blocks.abs().amax(2) / 448).clamp(min=1e-12)
    return (blocks / scale[..., None]).flatten(1).to(x.dtype), scale


def _quantise(x, block, floor):
    blocks = x.float().reshape(-1, block)
    scale = (blocks.abs().amax(1, keepdim=True) / 448).clamp(min=floor)
    return (blocks / scale).reshape(x.shape).to(x.dtype), scale.reshape(len(x), -1)


def wrong(x, block):
    return _quantise(x, block, floor=0.0)


def right(x, block):
    return _quantise(x, block, floor=1e-12)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(8, 256, generator=rng).bfloat16(), 128


def trigger():
    x, block = example()
    x[5, block:] = 0
    return x, block
