"""Cross entropy with label smoothing leaves ignored rows (target -100) out of its one-hot term, but
still counts them in its uniform term.
"""

import torch
import torch.nn.functional as F

ADDRESS = "https://github.com/pytorch/pytorch/issues/73205"
IGNORE = -100


def reference(logits, target, smoothing):
    if logits.ndim != 2 or target.shape != logits.shape[:1] or not 0 <= smoothing <= 1:
        raise ValueError("one target for each row of logits, and smoothing from 0 to 1")
    if ((target != IGNORE) & ((target < 0) | (target >= logits.shape[1]))).any():
        raise ValueError("a target is a class or -100")
    return F.cross_entropy(logits, target.long(), reduction="sum", label_smoothing=smoothing)


def _loss(logits, target, smoothing, mask_uniform):
    x = logits.float()
    x = x - x.amax(-1, keepdim=True)
    log_total = x.exp().sum(-1).log()
    counted = target != IGNORE
    hit = x.gather(1, target.long().clamp(min=0)[:, None])[:, 0]
    one_hot = torch.where(counted, log_total - hit, 0)
    uniform = log_total - x.mean(-1)
    if mask_uniform:
        uniform = torch.where(counted, uniform, 0)
    loss = (1 - smoothing) * one_hot.sum()
    if smoothing:
        loss = loss + smoothing * uniform.sum()
    return loss.to(logits.dtype)


def wrong(logits, target, smoothing):
    return _loss(logits, target, smoothing, mask_uniform=False)


def right(logits, target, smoothing):
    return _loss(logits, target, smoothing, mask_uniform=True)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(24, 50, generator=rng), torch.randint(50, (24,), generator=rng), 0.1


def trigger():
    logits, target, smoothing = example()
    target[-5:] = IGNORE
    return logits, target, smoothing
