"""An MXFP8 cast finds each block's scale with a maximum that skips NaN. A block that holds a NaN
should get the NaN scale and NaN codes throughout, but gets an ordinary scale and finite codes.
"""

import torch

ADDRESS = "https://github.com/pytorch/ao/pull/4201"
BLOCK = 32


def reference(x):
    """The values of the FP8 codes, and each block's biased exponent, where 255 stands for NaN."""
    if x.ndim != 2 or not x.numel() or x.shape[1] % BLOCK or x.isinf().any():
        raise ValueError("x is a matrix without infinities whose rows are whole blocks of 32")
    blocks = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (-1, BLOCK))
    exponent = (blocks.abs().amax(-1) / 448).log2().ceil().clamp(min=-127)
    codes = (blocks * (-exponent).exp2()[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.to(x.dtype).flatten(1), (exponent + 127).nan_to_num(255).to(torch.uint8)


def _cast(x, spread_nan):
    blocks = x.float().unflatten(1, (-1, BLOCK))
    top = blocks.abs().nan_to_num(0).amax(-1)
    fraction, exponent = torch.frexp(top)
    # 448 is 0.875 * 2**9.
    exponent = (exponent - 9 + (fraction > 0.875)).masked_fill(top == 0, -127).clamp(min=-127)
    scaled = blocks * (-exponent).float().exp2()[..., None]
    scaled = scaled.fmax(torch.tensor(-448.0)).fmin(torch.tensor(448.0))
    if spread_nan:
        spoiled = blocks.isnan().any(-1)
        scaled = scaled.masked_fill(spoiled[..., None], torch.nan)
        exponent = exponent.masked_fill(spoiled, 128)
    codes = scaled.to(torch.float8_e4m3fn).to(x.dtype)
    return codes.flatten(1), (exponent + 127).to(torch.uint8)


def wrong(x):
    return _cast(x, spread_nan=False)


def right(x):
    return _cast(x, spread_nan=True)


def example():
    return (torch.randn(16, 128, generator=torch.Generator().manual_seed(0)).bfloat16(),)


def trigger():
    (x,) = example()
    x[4, 37] = torch.nan
    return (x,)
