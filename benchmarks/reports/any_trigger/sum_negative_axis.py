"""A sum counts a negative axis from the end of at most four axes. On a tensor with five or more,
it reduces another axis than the one asked for and returns that in the expected shape.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/132732"


def reference(x, dim):
    if not x.is_floating_point() or not -x.ndim <= dim < x.ndim:
        raise ValueError("x is floating point and dim is one of its axes")
    return x.sum(dim)


def _sum(x, dim, rank):
    shape = list(x.shape)
    del shape[dim]
    out = torch.zeros(shape, dtype=x.dtype)
    sums = x.float().sum(dim % rank if dim < 0 else dim).flatten()[: out.numel()]
    out.view(-1)[: len(sums)] = sums
    return out


def wrong(x, dim):
    return _sum(x, dim, min(x.ndim, 4))


def right(x, dim):
    return _sum(x, dim, x.ndim)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, 8, 4, 5, generator=rng), 1


def trigger():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, 3, 4, 2, 5, generator=rng), -3
