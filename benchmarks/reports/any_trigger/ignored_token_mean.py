"""A fused cross entropy takes its mean over all rows. Where some targets are ignored, they still
count in the divisor and the loss comes out too small.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/NVIDIA/TransformerEngine/pull/2476"


def reference(logits, target, ignore_index):
    if logits.ndim != 2 or target.shape != logits.shape[:1] or not logits.isfinite().all():
        raise ValueError("logits is finite and [tokens, vocab], and target is [tokens]")
    live = target[target != ignore_index]
    if not len(live) or not ((live >= 0) & (live < logits.shape[1])).all():
        raise ValueError("some target is not ignored, and each such target is a class")
    return F.cross_entropy(logits, target.long(), ignore_index=ignore_index)


def _loss(logits, target, ignore_index, count_ignored):
    live = target != ignore_index
    rows = logits[live].float()
    rows = rows - rows.amax(1, keepdim=True)
    losses = rows.exp().sum(1).log() - rows.gather(1, target[live, None].long())[:, 0]
    return (losses / len(logits if count_ignored else rows)).sum().to(logits.dtype)


def wrong(logits, target, ignore_index):
    return _loss(logits, target, ignore_index, count_ignored=True)


def right(logits, target, ignore_index):
    return _loss(logits, target, ignore_index, count_ignored=False)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(32, 100, generator=rng), torch.randint(100, (32,), generator=rng), -100


def trigger():
    logits, target, ignore_index = example()
    target[-6:] = ignore_index
    return logits, target, ignore_index
