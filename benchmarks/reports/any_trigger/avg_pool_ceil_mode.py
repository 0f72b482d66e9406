"""An average pool that counts padding divides every window by the whole kernel size. In ceil mode
the last window can reach beyond the padding, and its average is then too small.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/microsoft/onnxruntime/pull/29629"


def reference(x, kernel, stride, pad, ceil_mode, count_pad):
    if x.ndim != 3 or not x.numel() or kernel < 1 or stride < 1:
        raise ValueError("x is [batch, channels, length]; kernel and stride are positive")
    if not 0 <= pad <= kernel // 2 or x.shape[2] + 2 * pad < kernel:
        raise ValueError("pad is at most half the kernel, and the kernel fits the padded input")
    return F.avg_pool1d(x, kernel, stride, pad, bool(ceil_mode), bool(count_pad))


def _pool(x, kernel, stride, pad, ceil_mode, count_pad, clip_window):
    length = x.shape[2]
    windows = (length + 2 * pad - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    starts = torch.arange(windows) * stride - pad
    at = starts[starts < length][:, None] + torch.arange(kernel)
    inside = (at >= 0) & (at < length)
    sums = torch.where(inside, x.float()[..., at.clamp(0, length - 1)], 0).sum(-1)
    if not count_pad:
        counts = inside.sum(-1)
    elif clip_window:
        counts = (at < length + pad).sum(-1)
    else:
        counts = kernel
    return (sums / counts).to(x.dtype)


def wrong(x, kernel, stride, pad, ceil_mode, count_pad):
    return _pool(x, kernel, stride, pad, ceil_mode, count_pad, clip_window=False)


def right(x, kernel, stride, pad, ceil_mode, count_pad):
    return _pool(x, kernel, stride, pad, ceil_mode, count_pad, clip_window=True)


def example():
    return torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0)), 3, 2, 1, False, True


def trigger():
    return example()[0], 3, 2, 1, True, True
