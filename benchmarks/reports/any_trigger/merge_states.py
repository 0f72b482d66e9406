"""Two partial attention results are merged by their log-sum-exps. Where neither part saw a key,
both are -inf, and subtracting their maximum gives NaN. The output there should be zero.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/39148"


def reference(prefix, prefix_lse, suffix, suffix_lse):
    if prefix.shape != suffix.shape or not prefix_lse.shape == suffix_lse.shape == prefix.shape[:2]:
        raise ValueError("outputs are [tokens, heads, dim] and log-sum-exps are [tokens, heads]")
    lse = torch.stack([prefix_lse, suffix_lse])
    if not (lse < torch.inf).all():
        raise ValueError("a log-sum-exp is finite or -inf")
    share = torch.where(lse.isneginf().all(0), 0, lse.softmax(0))[..., None]
    return (share[0] * prefix + share[1] * suffix).to(prefix.dtype)


def _merge(prefix, prefix_lse, suffix, suffix_lse, guard_empty):
    top = torch.maximum(prefix_lse, suffix_lse).float()
    if guard_empty:
        top = top.masked_fill(top.isneginf(), 0)
    a, b = ((lse.float() - top).exp()[..., None] for lse in (prefix_lse, suffix_lse))
    total = (a + b).clamp(min=1) if guard_empty else a + b
    return (prefix.float() * (a / total) + suffix.float() * (b / total)).to(prefix.dtype)


def wrong(prefix, prefix_lse, suffix, suffix_lse):
    return _merge(prefix, prefix_lse, suffix, suffix_lse, guard_empty=False)


def right(prefix, prefix_lse, suffix, suffix_lse):
    return _merge(prefix, prefix_lse, suffix, suffix_lse, guard_empty=True)


def example():
    rng = torch.Generator().manual_seed(0)
    prefix, suffix = (torch.randn(12, 4, 32, generator=rng).half() for _ in range(2))
    prefix_lse, suffix_lse = (torch.randn(12, 4, generator=rng) for _ in range(2))
    return prefix, prefix_lse, suffix, suffix_lse


def trigger():
    prefix, prefix_lse, suffix, suffix_lse = example()
    prefix[7] = suffix[7] = 0
    prefix_lse[7] = suffix_lse[7] = -torch.inf
    return prefix, prefix_lse, suffix, suffix_lse
