"""A convolution reads any input whose strides are in channels-last order as tightly packed. A slice
of the channels of a wider channels-last tensor has gaps, so the wrong elements are read.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/180984"


def reference(x, weight):
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1]:
        raise ValueError("x is [batch, in, height, width] and weight is [out, in, rows, columns]")
    if not x.numel() or not weight.numel():
        raise ValueError("the inputs are not empty")
    if weight.shape[2] > x.shape[2] or weight.shape[3] > x.shape[3]:
        raise ValueError("the filter fits in the image")
    return torch.nn.functional.conv2d(x, weight)


def _convolve(x, weight, packed):
    batch, channels, height, width = x.shape
    if packed:
        strides = (height * width * channels, width * channels, channels, 1)
        pixels = x.as_strided((batch, height, width, channels), strides)
    else:
        pixels = x.permute(0, 2, 3, 1)
    patches = pixels.float().unfold(1, weight.shape[2], 1).unfold(2, weight.shape[3], 1)
    return torch.einsum("nhwcij,ocij->nohw", patches, weight.float()).to(x.dtype)


def wrong(x, weight):
    batch, channel, row, column = x.stride()
    ordered = channel > 0 and channel * x.shape[1] <= column
    ordered = ordered and column * x.shape[3] <= row and row * x.shape[2] <= batch
    return _convolve(x, weight, ordered)


def right(x, weight):
    return _convolve(x, weight, x.is_contiguous(memory_format=torch.channels_last))


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, 4, 8, 8, generator=rng), torch.randn(6, 4, 3, 3, generator=rng) / 6


def trigger():
    x, weight = example()
    wide = torch.cat([x, x.flip(0)], 1).contiguous(memory_format=torch.channels_last)
    return wide[:, :4], weight
