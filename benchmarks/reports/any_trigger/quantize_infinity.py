"""An affine quantizer converts to a 32-bit integer before it clamps. Positive infinity does not
fit and becomes the lowest integer, so it is quantized to 0 where it should saturate at 255.
"""

import math

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/133557"


def reference(x, scale, zero_point):
    # With a power of two the division is exact, so ties round alike in every dtype.
    if not 2**-60 <= scale <= 2**60 or math.frexp(scale)[0] != 0.5:
        raise ValueError("scale is a power of two of moderate size")
    if not 0 <= zero_point <= 255 or x.isnan().any():
        raise ValueError("zero_point is a byte and x holds no NaN")
    return ((x / scale).round() + zero_point).clamp(0, 255).to(torch.uint8)


def _quantize(x, scale, zero_point, clamp_first):
    steps = (x.float() * (1 / scale)).round()
    if clamp_first:
        steps = steps.clamp(-255, 255)
    whole = torch.where(steps.abs() < 2**31, steps, -(2.0**31)).long()
    return (whole + zero_point).clamp(0, 255).to(torch.uint8)


def wrong(x, scale, zero_point):
    return _quantize(x, scale, zero_point, clamp_first=False)


def right(x, scale, zero_point):
    return _quantize(x, scale, zero_point, clamp_first=True)


def example():
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(0)), 0.03125, 128


def trigger():
    x, *settings = example()
    x[2, 5] = torch.inf
    return x, *settings
