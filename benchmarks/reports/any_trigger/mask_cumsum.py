"""The running sum of a boolean tensor is kept in eight bits and widened only at the end. It wraps
around once more than 127 elements along the axis are true.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/96614"


def reference(mask, dim):
    if mask.dtype != torch.bool or not -mask.ndim <= dim < mask.ndim:
        raise ValueError("mask is boolean and dim is one of its axes")
    return mask.cumsum(dim)


def _scan(mask, dim, counter):
    total = mask.movedim(dim, 0).to(counter)
    step = 1
    while step < len(total):
        total = torch.cat([total[:step], total[step:] + total[:-step]])
        step *= 2
    return total.movedim(0, dim).long().contiguous()


def wrong(mask, dim):
    return _scan(mask, dim, torch.int8)


def right(mask, dim):
    return _scan(mask, dim, torch.int64)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.rand(20, 5, generator=rng) < 0.5, 0


def trigger():
    rng = torch.Generator().manual_seed(0)
    return torch.rand(600, 5, generator=rng) < 0.5, 0
