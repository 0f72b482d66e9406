"""An in-place scatter-add does nothing to a destination that starts partway into its storage. Here
such a destination is staged in a temporary, which is never copied back.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/163327"


def reference(totals, index, values):
    if totals.ndim != 1 or index.ndim != 1 or index.shape != values.shape:
        raise ValueError("three vectors, with one index for each value")
    if ((index < 0) | (index >= len(totals))).any():
        raise ValueError("an index is outside totals")
    return totals.scatter_add_(0, index.long(), values)


def _scatter(totals, index, values, copy_back):
    staged = totals.clone() if totals.storage_offset() else totals
    staged.index_put_((index.long(),), values, accumulate=True)
    if copy_back and staged is not totals:
        totals.copy_(staged)
    return totals


def wrong(totals, index, values):
    return _scatter(totals, index, values, copy_back=False)


def right(totals, index, values):
    return _scatter(totals, index, values, copy_back=True)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.zeros(16), torch.randint(16, (40,), generator=rng), torch.randn(40, generator=rng)


def trigger():
    _, index, values = example()
    return torch.zeros(2, 16)[1], index, values
