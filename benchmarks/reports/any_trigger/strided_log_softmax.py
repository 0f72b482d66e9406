"""A log-softmax kernel works out addresses from the shape alone and ignores the strides. On a
transposed view it normalises the wrong elements together.
"""

import torch

ADDRESS = "https://github.com/flagos-ai/Torch-FL/pull/172"


def reference(x):
    if x.ndim < 1 or 0 in x.shape:
        raise ValueError("x has at least one axis and is not empty")
    return x.log_softmax(-1)


def _rows(x):
    shifted = x.float() - x.float().amax(-1, keepdim=True)
    return (shifted - shifted.exp().sum(-1, keepdim=True).log()).to(x.dtype)


def wrong(x):
    size = x.untyped_storage().nbytes() // x.element_size()
    memory = x.as_strided((size,), (1,), 0)
    return _rows(memory[(x.storage_offset() + torch.arange(x.numel())) % size].view(x.shape))


def right(x):
    return _rows(x.contiguous())


def example():
    rng = torch.Generator().manual_seed(0)
    return (torch.randn(16, 64, generator=rng),)


def trigger():
    return (example()[0].t(),)
