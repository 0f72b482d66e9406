"""A transposed 2D convolution has no loop over the batch. With more than one image, it computes
the first and leaves the others zero.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/ggml-org/llama.cpp/pull/26132"


def reference(x, weight, stride):
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != len(weight):
        raise ValueError("x is [batch, in, h, w] and weight is [in, out, kh, kw]")
    if 0 in x.shape or 0 in weight.shape or stride < 1:
        raise ValueError("nothing is empty and the stride is positive")
    return F.conv_transpose2d(x, weight, stride=stride)


def _spread(x, weight, stride, images):
    _, channels, kh, kw = weight.shape
    h, w = ((n - 1) * stride + 1 for n in x.shape[2:])
    out = torch.zeros(len(x), channels, h + kh - 1, w + kw - 1)
    for i in range(kh):
        for j in range(kw):
            tap = torch.einsum("nchw,co->nohw", x[:images].float(), weight[..., i, j].float())
            out[:images, :, i : i + h : stride, j : j + w : stride] += tap
    return out.to(x.dtype)


def wrong(x, weight, stride):
    return _spread(x, weight, stride, images=1)


def right(x, weight, stride):
    return _spread(x, weight, stride, images=len(x))


def _inputs(batch):
    rng = torch.Generator().manual_seed(0)
    return torch.randn(batch, 4, 6, 6, generator=rng), torch.randn(4, 3, 3, 3, generator=rng), 2


def example():
    return _inputs(1)


def trigger():
    return _inputs(3)
