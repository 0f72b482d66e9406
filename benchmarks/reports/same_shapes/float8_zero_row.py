"""Float8 quantization derives each row's scale from its largest magnitude, with no floor. A row of
zeros gets the scale 0, and dividing by it turns the row into NaN.
"""

import torch

ADDRESS = "https://github.com/pytorch/ao/pull/4762"

FP8 = torch.float8_e4m3fn


def reference(x):
    """x after a round trip through float8, with a power of two as each row's scale."""
    if x.ndim != 2 or not x.shape[1] or not x.isfinite().all():
        raise ValueError("x is a finite [rows, columns] matrix, with one column or more")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scales = torch.tensor([2.0**n for n in range(-126, 121)], dtype=wide.dtype)
    scale = scales[(wide.abs().amax(1, keepdim=True) > 448 * scales).sum(1), None]
    return ((wide / scale).to(FP8).to(wide.dtype) * scale).to(x.dtype)


def _round_trip(x, lowest_exponent):
    top = x.float().abs().amax(1, keepdim=True)
    # 448, the largest float8, is 0.875 * 2**9.
    fraction, exponent = top.frexp()
    exponent = (exponent - 9 + (fraction > 0.875)).float().masked_fill(top == 0, -torch.inf)
    scale = exponent.clamp(min=lowest_exponent).exp2()
    return ((x.float() / scale).to(FP8).float() * scale).to(x.dtype)


def wrong(x):
    return _round_trip(x, -torch.inf)


def right(x):
    return _round_trip(x, -126)


def example():
    rng = torch.Generator().manual_seed(0)
    return (torch.randn(16, 64, generator=rng).bfloat16(),)


def trigger():
    (x,) = example()
    x[9] = 0
    return (x,)
