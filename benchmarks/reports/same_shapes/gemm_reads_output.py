"""A GEMM always loads the output buffer and scales it by beta. With beta at 0 the buffer may be
uninitialized, and any NaN that it happens to hold reaches the result.
"""

import torch

ADDRESS = "https://github.com/flashinfer-ai/flashinfer/issues/4724"


def reference(a, b, c, alpha, beta):
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b) or c.shape != (len(a), b.shape[1]):
        raise ValueError("a is [m, k], b is [k, n] and c is [m, n]")
    product = alpha * (a @ b)
    return product + beta * c if beta else product


def _gemm(a, b, c, alpha, beta, load_c):
    total = torch.zeros(c.shape)
    for start in range(0, len(b), 32):
        total += a[:, start : start + 32].float() @ b[start : start + 32].float()
    total *= alpha
    if load_c:
        total += beta * c.float()
    return total.to(a.dtype)


def wrong(a, b, c, alpha, beta):
    return _gemm(a, b, c, alpha, beta, load_c=True)


def right(a, b, c, alpha, beta):
    return _gemm(a, b, c, alpha, beta, load_c=beta != 0)


def example():
    rng = torch.Generator().manual_seed(0)
    a, b = torch.randn(16, 64, generator=rng).half(), torch.randn(64, 24, generator=rng).half()
    return a, b, torch.randn(16, 24, generator=rng).half(), 1.0, 0.5


def trigger():
    a, b, c, alpha, _ = example()
    return a, b, torch.full_like(c, torch.nan), alpha, 0.0
