"""A sampler groups its rows of logits by sampling type, and then applies penalties that are still
in request order. Where a greedy request follows a random one, rows get each other's penalties.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/1309"


def reference(logits, counts, penalties, temperatures):
    """The logits to sample from. A temperature of 0 marks a greedy row, which is not scaled."""
    if logits.ndim != 2 or counts.shape != logits.shape or (counts < 0).any():
        raise ValueError("logits and counts are [batch, vocab], and a count is not negative")
    if not penalties.shape == temperatures.shape == logits.shape[:1]:
        raise ValueError("penalties and temperatures are [batch]")
    if not (temperatures >= 0).all():
        raise ValueError("a temperature is not negative")
    divisor = torch.where(temperatures == 0, 1, temperatures)
    return (logits - penalties[:, None] * counts) / divisor[:, None]


def _prepare(logits, counts, penalties, temperatures, group_first):
    order = (temperatures > 0).int().argsort(stable=True)
    rows = logits.float()[order] if group_first else logits.float()
    rows = rows - penalties.float()[:, None] * counts.float()
    rows = rows / temperatures.float().masked_fill(temperatures == 0, 1)[:, None]
    grouped = rows if group_first else rows[order]
    return grouped[order.argsort()].to(logits.dtype)


def wrong(logits, counts, penalties, temperatures):
    return _prepare(logits, counts, penalties, temperatures, group_first=True)


def right(logits, counts, penalties, temperatures):
    return _prepare(logits, counts, penalties, temperatures, group_first=False)


def example():
    rng = torch.Generator().manual_seed(0)
    logits, counts = torch.randn(4, 64, generator=rng), torch.randint(3, (4, 64), generator=rng)
    return logits, counts, torch.tensor([0.0, 0.2, 0.5, 1.0]), torch.tensor([1.0, 0.7, 0.9, 0.8])


def trigger():
    *rest, temperatures = example()
    temperatures[::2] = 0
    return *rest, temperatures
