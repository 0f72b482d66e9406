"""A radix top-k copies the coarse bin that holds the threshold to a buffer of 4096 entries. Where
the scores cluster so that more fall in that bin, the late ones are dropped, however large they are.
"""

import torch

ADDRESS = "https://github.com/vllm-project/vllm/pull/55314"

STASH = 4096


def reference(scores, k):
    """Each row's k best scores, in descending order."""
    if scores.ndim != 2 or not 1 <= k <= min(scores.shape[1], 2048):
        raise ValueError("scores is [rows, keys], and k is 1 to 2048 and at most keys")
    if scores.isnan().any():
        raise ValueError("a score is not NaN")
    return scores.topk(k).values


def _select(scores, k, capacity):
    out = torch.empty(len(scores), k)
    for i, row in enumerate(scores.float()):
        # The top byte of the float16 value, as an ordered key.
        byte = row.half().view(torch.int16).int() >> 8
        bins = torch.where(byte < 0, -129 - byte, byte)
        threshold = bins.kthvalue(len(row) - k + 1).values
        kept = torch.cat([row[bins > threshold], row[bins == threshold][:capacity]])
        out[i] = kept.sort(descending=True).values[:k]
    return out.to(scores.dtype)


def wrong(scores, k):
    return _select(scores, k, STASH)


def right(scores, k):
    return _select(scores, k, None)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(2, 12288, generator=rng), 2048


def trigger():
    scores, k = example()
    rng = torch.Generator().manual_seed(1)
    return 1 + 0.24 * torch.rand(scores.shape, generator=rng), k
