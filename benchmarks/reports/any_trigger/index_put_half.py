"""An accumulating index_put rounds to the tensor's dtype after every addition. Where thousands of
float16 values go to the same element, the rounding errors build up.
"""

import torch

ADDRESS = "https://github.com/pytorch/pytorch/issues/156173"


def reference(base, index, values):
    if base.ndim != 1 or not len(base) or index.ndim != 1 or index.shape != values.shape:
        raise ValueError("base is a vector, and index and values are vectors of one length")
    if ((index < 0) | (index >= len(base))).any():
        raise ValueError("an index is out of range")
    return base + torch.stack([values[index == slot].sum() for slot in range(len(base))])


def _by_slot(base, index, values):
    counts = index.bincount(minlength=len(base))
    return values[index.argsort(stable=True)].float().split(counts.tolist())


def wrong(base, index, values):
    queues = torch.nn.utils.rnn.pad_sequence(_by_slot(base, index, values))
    out = base.clone()
    for step in queues:
        out = (out.float() + step).to(base.dtype)
    return out


def right(base, index, values):
    totals = torch.stack([queue.sum() for queue in _by_slot(base, index, values)])
    return (base.float() + totals).to(base.dtype)


def _inputs(slots, count):
    rng = torch.Generator().manual_seed(0)
    index = torch.randint(slots, (count,), generator=rng)
    return torch.zeros(slots).half(), index, torch.randn(count, generator=rng).half()


def example():
    return _inputs(32, 24)


def trigger():
    return _inputs(4, 131072)
