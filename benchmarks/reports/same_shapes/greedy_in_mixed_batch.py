"""A batch of greedy rows takes the argmax, but beside a random row a greedy one is only given a
tiny temperature. Where its best logits are tied, it then splits its probability between them.
"""

import torch

ADDRESS = "https://github.com/FlashML-org/FreeToken/pull/471"


def reference(logits, temperatures):
    """The distribution to sample from. At temperature 0 the first best token gets all of it."""
    if logits.ndim != 2 or not logits.numel() or temperatures.shape != logits.shape[:1]:
        raise ValueError("logits is [batch, vocab] and not empty, and temperatures is [batch]")
    if not logits.isfinite().all() or not (temperatures.isfinite() & (temperatures >= 0)).all():
        raise ValueError("the inputs are finite, and a temperature is not negative")
    out = torch.zeros_like(logits)
    for row, temperature in enumerate(temperatures):
        if temperature == 0:
            out[row, logits[row].argmax()] = 1
        else:
            out[row] = (logits[row] / temperature).softmax(0)
    return out


def _distribution(logits, temperatures, take_argmax):
    rows = logits.float()
    best = torch.zeros(rows.shape).scatter(1, rows.argmax(1, keepdim=True), 1)
    divisor = temperatures.float().masked_fill(temperatures == 0, 1e-6)[:, None]
    soft = ((rows - rows.amax(1, keepdim=True)) / divisor).softmax(1)
    return torch.where(take_argmax, best, soft).to(logits.dtype)


def wrong(logits, temperatures):
    return _distribution(logits, temperatures, (temperatures == 0).all())


def right(logits, temperatures):
    return _distribution(logits, temperatures, (temperatures == 0)[:, None])


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(4, 64, generator=rng), torch.tensor([0.0, 0.8, 1.0, 0.0])


def trigger():
    logits, temperatures = example()
    logits[0, logits[0].topk(2).indices] = logits[0].max()
    return logits, temperatures
