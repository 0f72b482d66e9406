"""A packed scan keeps its states on one grid of chunks for the whole batch, and they are looked up
as if each request had its own. A request that starts off the grid gets the state of another token.
"""

import torch

ADDRESS = "https://github.com/sgl-project/sglang/issues/31833"


def reference(x, log_decay, offsets, chunk):
    """Each request's state after the last of its whole chunks."""
    if x.ndim != 2 or log_decay.shape != x.shape[:1] or not (log_decay <= 0).all():
        raise ValueError("x is [tokens, dim], and log_decay is [tokens] and at most 0")
    if offsets.ndim != 1 or len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != len(x):
        raise ValueError("offsets run from 0 to tokens")
    if chunk < 1 or (offsets.diff() < chunk).any():
        raise ValueError("each request holds a whole chunk or more")
    states = []
    for start, length in zip(offsets.tolist(), offsets.diff().tolist(), strict=False):
        state = x.new_zeros(x.shape[1])
        for t in range(start, start + length // chunk * chunk):
            state = state * log_decay[t].exp() + x[t]
        states.append(state)
    return torch.stack(states)


def _scan(x, log_decay, offsets):
    states, decay = x.float().clone(), log_decay.float().exp()
    starts = set(offsets.tolist())
    for t in range(len(x)):
        if t not in starts:
            states[t] += states[t - 1] * decay[t]
    return states.to(x.dtype)


def wrong(x, log_decay, offsets, chunk):
    grid = _scan(x, log_decay, offsets)[chunk - 1 :: chunk]
    return grid[(offsets.diff() // chunk).cumsum(0) - 1]


def right(x, log_decay, offsets, chunk):
    ends = offsets[:-1] + offsets.diff() // chunk * chunk
    return _scan(x, log_decay, offsets)[ends.long() - 1]


def example():
    rng = torch.Generator().manual_seed(0)
    x, log_decay = torch.randn(128, 16, generator=rng), -0.2 * torch.rand(128, generator=rng)
    return x, log_decay, torch.tensor([0, 32, 96, 128], dtype=torch.int32), 16


def trigger():
    x, log_decay, _, chunk = example()
    return x, log_decay, torch.tensor([0, 37, 87, 128], dtype=torch.int32), chunk
