"""A fused linear layer and cross-entropy accepts label smoothing and never hands it to its kernel.
Any smoothing but the default of 0 gives the unsmoothed loss.
"""

import torch

ADDRESS = "https://github.com/linkedin/Liger-Kernel/issues/243"

IGNORE = -100
CHUNK = 8


def reference(x, weight, targets, smoothing):
    if x.ndim != 2 or weight.shape[1:] != x.shape[1:] or targets.shape != x.shape[:1]:
        raise ValueError("x is [tokens, dim], weight is [vocab, dim] and targets is [tokens]")
    kept = targets[targets != IGNORE]
    if not len(kept) or ((kept < 0) | (kept >= len(weight))).any():
        raise ValueError("a target is a class or -100, and one or more are classes")
    if not 0 <= smoothing <= 1:
        raise ValueError("smoothing is 0 to 1")
    logits = x @ weight.T
    return torch.nn.functional.cross_entropy(logits, targets.long(), label_smoothing=smoothing)


def _loss(x, weight, targets, smoothing=0.0):
    kept = targets != IGNORE
    total = torch.zeros(())
    for rows, labels in zip(x[kept].split(CHUNK), targets[kept].split(CHUNK), strict=False):
        logits = rows.float() @ weight.float().T
        logits = logits - logits.amax(1, keepdim=True)
        costs = logits.exp().sum(1, keepdim=True).log() - logits
        total += (1 - smoothing) * costs.gather(1, labels.long()[:, None]).sum()
        total += smoothing * costs.mean(1).sum()
    return (total / kept.sum()).to(x.dtype)


def wrong(x, weight, targets, smoothing):
    return _loss(x, weight, targets)


def right(x, weight, targets, smoothing):
    return _loss(x, weight, targets, smoothing)


def example():
    rng = torch.Generator().manual_seed(0)
    x, weight = torch.randn(16, 32, generator=rng), torch.randn(100, 32, generator=rng) / 4
    return x, weight, torch.randint(100, (16,), generator=rng), 0.0


def trigger():
    return *example()[:3], 0.1
