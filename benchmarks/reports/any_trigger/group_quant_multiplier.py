"""An FP8 group quantizer with power-of-two scales keeps the inverse scale in the input's dtype.
For a float16 group of small values the inverse overflows, and every code in the group saturates.
"""

import torch

ADDRESS = "https://github.com/sgl-project/sglang/pull/33533"


def reference(x, group):
    """The values of the FP8 codes, and each group's biased exponent."""
    if x.ndim != 2 or not x.numel() or group < 1 or x.shape[1] % group:
        raise ValueError("x is [tokens, hidden], and hidden is made of whole groups")
    if not x.isfinite().all():
        raise ValueError("x is finite")
    groups = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (-1, group))
    exponent = (groups.abs().amax(-1).clamp(min=1e-10) / 448).log2().ceil()
    codes = (groups / exponent.exp2()[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.to(x.dtype).flatten(1), (exponent + 127).to(torch.uint8)


def _quantize(x, group, multiplier_dtype):
    groups = x.float().unflatten(1, (-1, group))
    fraction, exponent = torch.frexp(groups.abs().amax(-1).clamp(min=1e-10))
    # 448 is 0.875 * 2**9.
    exponent = exponent - 9 + (fraction > 0.875)
    multiplier = (-exponent).float().exp2().to(multiplier_dtype).float()
    codes = (groups * multiplier[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.to(x.dtype).flatten(1), (exponent + 127).to(torch.uint8)


def wrong(x, group):
    return _quantize(x, group, x.dtype)


def right(x, group):
    return _quantize(x, group, torch.float32)


def example():
    return torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).half(), 128


def trigger():
    x, group = example()
    x[3] *= 1e-3
    return x, group
