"""The 2-norm of a whole tensor adds every square to one float32 total. With many millions of
elements the total outgrows the squares, which are rounded away, and the norm comes out too small.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/20551"


def reference(x):
    if not x.numel() or not x.isfinite().all():
        raise ValueError("x is finite and not empty")
    return x.square().sum().sqrt()


def _norm(x, add_up):
    values = x.float().flatten()
    # Scaling by a power of two keeps the squares in range.
    unit = (torch.frexp(values.abs().max()).exponent - 1).float().exp2()
    return (add_up((values / unit).square()).sqrt() * unit).to(x.dtype)


def _running_sum(terms):
    slot = torch.zeros(len(terms), dtype=torch.int32)
    return torch.zeros(1).index_add_(0, slot, terms)[0]


def wrong(x):
    return _norm(x, _running_sum)


def right(x):
    return _norm(x, torch.sum)


def example():
    return (torch.rand(5, 5, 16, generator=torch.Generator().manual_seed(0)),)


def trigger():
    return (torch.rand(400, 400, 64, generator=torch.Generator().manual_seed(0)),)
