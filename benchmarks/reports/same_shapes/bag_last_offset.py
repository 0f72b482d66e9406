"""An embedding bag in max mode is given the end of its last bag, and runs to the end of the indices
anyway. Where the last offset stops short of that, the spare indices join the last bag.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/106374"


def reference(table, indices, offsets):
    if table.ndim != 2 or indices.ndim != 1 or ((indices < 0) | (indices >= len(table))).any():
        raise ValueError("table is [rows, dim] and indices is a list of its rows")
    if offsets.ndim != 1 or len(offsets) < 2 or offsets[0] != 0:
        raise ValueError("offsets start at 0 and bound one bag or more")
    if (offsets.diff() < 0).any() or offsets[-1] > len(indices):
        raise ValueError("offsets do not fall or pass the end of the indices")
    bags = table[indices[: offsets[-1]].long()].split(offsets.diff().tolist())
    return torch.stack([bag.amax(0) if len(bag) else bag.sum(0) for bag in bags])


def _pool(table, indices, offsets):
    bag = torch.bucketize(torch.arange(len(indices)), offsets[1:-1].long().clone(), right=True)
    rows = table[indices.long()].float()
    out = torch.zeros(len(offsets) - 1, table.shape[1])
    out.scatter_reduce_(0, bag[:, None].expand_as(rows), rows, "amax", include_self=False)
    return out.to(table.dtype)


def wrong(table, indices, offsets):
    return _pool(table, indices, offsets)


def right(table, indices, offsets):
    return _pool(table, indices[: offsets[-1]], offsets)


def example():
    rng = torch.Generator().manual_seed(0)
    table, indices = torch.randn(20, 8, generator=rng), torch.randint(20, (12,), generator=rng)
    return table, indices, torch.tensor([0, 3, 7, 12])


def trigger():
    table, indices, offsets = example()
    offsets[-1] = 8
    return table, indices, offsets
