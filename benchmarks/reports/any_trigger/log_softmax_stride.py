"""A row-wise log-softmax steps through its source with the row stride of its destination. Where the
source is a range of columns from a wider matrix, every row but the first is read from elsewhere.
"""

import torch

ADDRESS = "https://github.com/kaldi-asr/kaldi/pull/985"


def reference(x):
    if x.ndim != 2 or not x.numel() or not x.isfinite().all():
        raise ValueError("x is a finite matrix that is not empty")
    return x.log_softmax(1)


def _log_softmax(x, own_stride):
    rows, cols = x.shape
    if x.stride(1) != 1:
        x = x.contiguous()
    size = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    memory = x.as_strided((size,), (1,))
    offsets = torch.arange(rows)[:, None] * (x.stride(0) if own_stride else cols)
    values = memory[(offsets + torch.arange(cols)).clamp(max=size - 1)].float()
    values = values - values.amax(1, keepdim=True)
    return (values - values.exp().sum(1, keepdim=True).log()).to(x.dtype)


def wrong(x):
    return _log_softmax(x, own_stride=False)


def right(x):
    return _log_softmax(x, own_stride=True)


def example():
    return (torch.randn(10, 40, generator=torch.Generator().manual_seed(0)),)


def trigger():
    return (torch.randn(10, 64, generator=torch.Generator().manual_seed(1))[:, :40],)
