"""A convolution's batch norm is folded by moving gamma into the variance, which squares it. A
channel whose trained gamma is negative comes out with the wrong sign.
"""

import torch

ADDRESS = "https://github.com/LeelaChessZero/lc0/pull/779"

CHANNELS = 8
EPS = 1e-5


class _Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        rng = torch.Generator().manual_seed(0)
        weight = torch.randn(CHANNELS, CHANNELS, 3, 3, generator=rng) / 8
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.gamma = torch.nn.Parameter(torch.ones(CHANNELS), requires_grad=False)
        self.beta = torch.nn.Parameter(torch.zeros(CHANNELS), requires_grad=False)
        self.register_buffer("mean", torch.randn(CHANNELS, generator=rng) / 4)
        self.register_buffer("var", 0.5 + torch.rand(CHANNELS, generator=rng))

    def tensors(self, dtype):
        return (t.to(dtype) for t in (self.weight, self.gamma, self.beta, self.mean, self.var))


class _Reference(_Block):
    def forward(self, x):
        if x.ndim != 4 or x.shape[1] != CHANNELS or not x.numel():
            raise ValueError(f"x is [batch, {CHANNELS}, height, width] and not empty")
        weight, gamma, beta, mean, var = self.tensors(x.dtype)
        if not (var >= 0).all():
            raise ValueError("a variance is not negative")
        y = torch.nn.functional.conv2d(x, weight, padding=1)
        return torch.nn.functional.batch_norm(y, mean, var, gamma, beta, eps=EPS)


class _Kernel(_Block):
    def __init__(self, gamma_in_variance):
        super().__init__()
        self.gamma_in_variance = gamma_in_variance

    def forward(self, x):
        weight, gamma, beta, mean, var = self.tensors(torch.float32)
        scale = gamma * (var + EPS).rsqrt()
        bias = beta - mean * scale
        if self.gamma_in_variance:
            mean, var = mean - beta / scale, 1 / scale.square() - EPS
            scale = (var + EPS).rsqrt()
            bias = -mean * scale
        weight = weight * scale[:, None, None, None]
        return torch.nn.functional.conv2d(x.float(), weight, bias, padding=1).to(x.dtype)


reference = _Reference()
wrong = _Kernel(gamma_in_variance=True)
right = _Kernel(gamma_in_variance=False)


def example():
    rng = torch.Generator().manual_seed(1)
    return (torch.randn(2, CHANNELS, 8, 8, generator=rng),)


def trigger():
    """Also makes one gamma negative in the three modules."""
    for module in (reference, wrong, right):
        module.gamma[5] = -0.3
    return example()
