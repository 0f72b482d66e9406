"""A fused layer norm takes the variance as the mean square less the squared mean. Where a row's
values lie close together and far from zero, the two cancel and the row is scaled wrongly.
"""

import torch

ADDRESS = "https://github.com/tracel-ai/burn/issues/5607"


def reference(x, gamma, beta, eps):
    if x.ndim != 2 or not x.shape[1] or not gamma.shape == beta.shape == x.shape[1:]:
        raise ValueError("x is [rows, dim], and gamma and beta are [dim]")
    if not eps > 0:
        raise ValueError("eps is positive")
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + eps).sqrt() * gamma + beta


def wrong(x, gamma, beta, eps):
    rows = x.float()
    mean = rows.mean(1, keepdim=True)
    variance = (rows.square().mean(1, keepdim=True) - mean.square()).clamp(min=0)
    return ((rows - mean) * (variance + eps).rsqrt() * gamma.float() + beta.float()).to(x.dtype)


def right(x, gamma, beta, eps):
    rows = x.float() - x.float().median(1, keepdim=True).values
    rows = rows - rows.mean(1, keepdim=True)
    # Scaled down so that the squares cannot overflow.
    size = rows.abs().amax(1, keepdim=True).clamp(min=1)
    rows = rows / size
    variance = rows.square().mean(1, keepdim=True) + eps / size / size
    return (rows * variance.rsqrt() * gamma.float() + beta.float()).to(x.dtype)


def example():
    rng = torch.Generator().manual_seed(0)
    return torch.randn(6, 16, generator=rng), torch.ones(16), torch.zeros(16), 1e-5


def trigger():
    x, *rest = example()
    x[2] = 100 + 1e-3 * torch.arange(16)
    return x, *rest
