"""A group norm rounds a group's channel count up to a power of two and masks only at the end of
the tensor. For any other group size, channels of the next group leak into the statistics.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/flagos-ai/FlagGems/issues/4984"


def reference(x, groups, eps):
    if x.ndim < 3 or 0 in x.shape or groups < 1 or x.shape[1] % groups or not eps > 0:
        raise ValueError("x is [batch, channels, ...], groups divides channels, eps is positive")
    grouped = x.reshape(len(x), groups, -1)
    variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    return ((grouped - mean) / (variance + eps).sqrt()).reshape(x.shape)


def _norm(x, groups, eps, mask_lanes):
    size = x.shape[1] // groups
    lanes = size if mask_lanes else 1 << (size - 1).bit_length()
    flat = x.float().flatten(2)
    count = size * flat.shape[2]
    padded = F.pad(flat, (0, 0, 0, lanes - size)).unfold(1, lanes, size)
    live = (torch.arange(groups)[:, None] * size + torch.arange(lanes) < x.shape[1])[:, None]
    # A second pass removes the rounding error of the first mean.
    centred = (padded - padded.sum((2, 3), keepdim=True) / count) * live
    if lanes == size:
        centred = centred - centred.mean((2, 3), keepdim=True)
    out = centred * (centred.square().sum((2, 3), keepdim=True) / count + eps).rsqrt()
    return out[..., :size].transpose(2, 3).reshape(x.shape).to(x.dtype).contiguous()


def wrong(x, groups, eps):
    return _norm(x, groups, eps, mask_lanes=False)


def right(x, groups, eps):
    return _norm(x, groups, eps, mask_lanes=True)


def _inputs(channels):
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, channels, 8, 8, generator=rng), 4, 1e-5


def example():
    return _inputs(16)


def trigger():
    return _inputs(12)
