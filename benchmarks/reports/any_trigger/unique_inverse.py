"""The inverse indices of `unique` are wrong for int64 keys above 2**24. The report suspects a
passage through float32, and that is what happens here: neighbouring keys become one.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/195595"


def reference(keys):
    if keys.ndim != 1 or keys.is_floating_point():
        raise ValueError("keys is a vector of integers")
    return torch.unique(keys, return_inverse=True)[1]


def _inverse(keys):
    ordered, order = keys.sort()
    opens_run = torch.zeros(len(keys), dtype=torch.int64)
    opens_run[1:] = ordered[1:] != ordered[:-1]
    return torch.empty_like(opens_run).scatter(0, order, opens_run.cumsum(0))


def wrong(keys):
    return _inverse(keys.float())


def right(keys):
    return _inverse(keys)


def example():
    return (torch.randint(100, (256,), generator=torch.Generator().manual_seed(0)),)


def trigger():
    return (example()[0] + 450_000_000,)
