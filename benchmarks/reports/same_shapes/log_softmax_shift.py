"""Log-softmax subtracts the row's log-sum-exp from the raw logits. Where the leading logits are
large and equal, the normalizer is rounded away, and each of them gets probability 1.
"""

import torch

ADDRESS = "https://github.com/ml-explore/mlx/pull/4169"


def reference(logits):
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError("logits is [rows, classes], with one class or more")
    if not (logits < torch.inf).all() or logits.isneginf().all(1).any():
        raise ValueError("logits are finite or -inf, and each row has a finite one")
    return logits.log_softmax(1)


def _normalize(x):
    return x - x.logsumexp(1, keepdim=True)


def wrong(logits):
    return _normalize(logits.float()).to(logits.dtype)


def right(logits):
    x = logits.float()
    return _normalize(x - x.amax(1, keepdim=True)).to(logits.dtype)


def example():
    rng = torch.Generator().manual_seed(0)
    return (torch.randn(8, 50, generator=rng),)


def trigger():
    (logits,) = example()
    return (torch.full_like(logits, 1e8),)
