"""An average pool that counts padding always divides by the window size. In ceil mode the last
window can reach beyond the padding, and its average comes out too small.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/microsoft/onnxruntime/pull/16752"


def reference(x, size, stride, pad, ceil_mode):
    if x.ndim != 3 or 0 in x.shape:
        raise ValueError("x is [batch, channels, length] and not empty")
    if stride < 1 or not 0 <= 2 * pad <= size or not 1 <= size <= x.shape[2] + 2 * pad:
        raise ValueError("the window fits, the stride is positive, pad is at most half a window")
    return F.avg_pool1d(x, size, stride, pad, bool(ceil_mode), count_include_pad=True)


def _pool(x, size, stride, pad, ceil_mode, clip_divisor):
    padded = x.shape[2] + 2 * pad
    count = (padded - size + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (count - 1) * stride >= padded - pad:
        count -= 1
    sums = F.pad(x.float(), (pad, pad + size)).unfold(2, size, stride)[:, :, :count].sum(-1)
    divisor = (padded - stride * torch.arange(count)).clamp(max=size) if clip_divisor else size
    return (sums / divisor).to(x.dtype)


def wrong(x, size, stride, pad, ceil_mode):
    return _pool(x, size, stride, pad, ceil_mode, clip_divisor=False)


def right(x, size, stride, pad, ceil_mode):
    return _pool(x, size, stride, pad, ceil_mode, clip_divisor=True)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, 3, 32, generator=rng), 3, 2, 1, False


def trigger():
    return *example()[:4], True
