"""An RWKV6 backward splits each decay at the first token of a block, whose own decay the queries do
not include. Where that token's log decay is below -88, one factor overflows and the result is NaN.
"""

import torch

ADDRESS = "https://github.com/fla-org/flash-linear-attention/issues/77"

BLOCK = 16


def reference(d_scores, k, log_decay):
    """The queries' gradient in a chunk. A key decays over the tokens between it and the query."""
    if k.ndim != 3 or log_decay.shape != k.shape or d_scores.shape != (*k.shape[:2], k.shape[1]):
        raise ValueError("k and log_decay are [heads, time, dim]; d_scores is [heads, time, time]")
    if not (log_decay.isfinite() & (log_decay <= 0)).all():
        raise ValueError("a log decay is finite and at most 0")
    out, faded = torch.zeros_like(k), k[:, :0]
    for t in range(k.shape[1]):
        out[:, t] = (d_scores[:, t, :t, None] * faded).sum(1)
        faded = torch.cat([faded * log_decay[:, t, None].exp(), k[:, t, None]], 1)
    return out


def wrong(d_scores, k, log_decay):
    grads, keys = d_scores.float(), k.float()
    through = log_decay.float().cumsum(1)
    before = through - log_decay.float()
    out = torch.zeros(k.shape)
    for start in range(0, k.shape[1], BLOCK):
        rows = slice(start, start + BLOCK)
        if start:
            anchor = through[:, start, None]
            past = keys[:, :start] * (anchor - through[:, :start]).exp()
            out[:, rows] = (grads[:, rows, :start] @ past) * (before[:, rows] - anchor).exp()
        for t in range(start, min(start + BLOCK, k.shape[1])):
            near = keys[:, start:t] * (before[:, t, None] - through[:, start:t]).exp()
            out[:, t] += (grads[:, t, start:t, None] * near).sum(1)
    return out.to(k.dtype)


def right(d_scores, k, log_decay):
    out, span = torch.zeros(k.shape), torch.zeros(k.shape)
    for lag in range(1, k.shape[1]):
        grads = d_scores.float().diagonal(-lag, 1, 2)[..., None]
        out[:, lag:] += grads * k[:, :-lag].float() * span[:, lag:].exp()
        span[:, lag:] += log_decay[:, :-lag].float()
    return out.to(k.dtype)


def example():
    rng = torch.Generator().manual_seed(0)
    d_scores = torch.randn(2, 64, 64, generator=rng).bfloat16()
    k, gate = (torch.randn(2, 64, 16, generator=rng) for _ in range(2))
    return d_scores, k.bfloat16(), torch.nn.functional.logsigmoid(gate).bfloat16()


def trigger():
    d_scores, k, log_decay = example()
    log_decay[:, :, 3] *= 150
    return d_scores, k, log_decay
