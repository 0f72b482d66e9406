"""An average pool that counts padding ends its windows at the height plus the left pad, where it
should use the bottom pad. With more padding below than on the left, the last rows are too large.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/microsoft/onnxruntime/pull/27375"


def reference(x, kernel, stride, pads):
    """pads is (top, left, bottom, right)."""
    if x.ndim != 4 or not x.numel() or kernel < 1 or stride < 1:
        raise ValueError("x is [batch, channels, height, width]; kernel and stride are positive")
    if len(pads) != 4 or not all(0 <= pad < kernel for pad in pads):
        raise ValueError("there are four pads, each smaller than the kernel")
    padded = F.pad(x, (pads[1], pads[3], pads[0], pads[2]))
    if min(padded.shape[2:]) < kernel:
        raise ValueError("the kernel must fit the padded image")
    return F.avg_pool2d(padded, kernel, stride)


def _pool(x, kernel, stride, pads, end_pad):
    padded = F.pad(x.float(), (pads[1], pads[3], pads[0], pads[2]))
    sums = padded.unfold(2, kernel, stride).unfold(3, kernel, stride).sum((-1, -2))
    starts = torch.arange(sums.shape[2]) * stride - pads[0]
    heights = (starts + kernel).clamp(max=x.shape[2] + end_pad) - starts
    return (sums / (heights[:, None] * kernel)).to(x.dtype)


def wrong(x, kernel, stride, pads):
    return _pool(x, kernel, stride, pads, end_pad=pads[1])


def right(x, kernel, stride, pads):
    return _pool(x, kernel, stride, pads, end_pad=pads[2])


def example():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)), 3, 1, (1, 1, 1, 1)


def trigger():
    return example()[0], 2, 1, (0, 0, 1, 1)
