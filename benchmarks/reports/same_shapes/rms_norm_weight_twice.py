"""The input gradient of an RMS norm applies the weight to its variance term a second time. A new
module's weight is all ones, which hides this. Any trained weight shows it.
"""

import torch

ADDRESS = "https://github.com/NVIDIA/Megatron-LM/pull/6859"

DIM = 64
EPS = 1e-6


class _Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(DIM), requires_grad=False)


class _Reference(_Norm):
    def forward(self, x, grad):
        if x.ndim != 2 or x.shape[1] != DIM or grad.shape != x.shape:
            raise ValueError(f"x and grad are [tokens, {DIM}]")
        rms = (x.square().mean(1, keepdim=True) + EPS).sqrt()
        unit, pulled = x / rms, grad * self.weight.to(x.dtype)
        return (pulled - unit * (pulled * unit).mean(1, keepdim=True)) / rms


class _Kernel(_Norm):
    def __init__(self, weight_twice):
        super().__init__()
        self.weight_twice = weight_twice

    def forward(self, x, grad):
        rows, weight = x.float(), self.weight.float()
        size = rows.abs().amax(1, keepdim=True).clamp(min=1)
        rows = rows / size
        inverse = (rows.square().mean(1, keepdim=True) + EPS / size / size).rsqrt()
        unit, direct = rows * inverse, grad.float() * weight
        variance_term = unit * (direct * unit).sum(1, keepdim=True) / DIM
        if self.weight_twice:
            variance_term = variance_term * weight
        return ((direct - variance_term) * inverse / size).to(x.dtype)


reference = _Reference()
wrong = _Kernel(weight_twice=True)
right = _Kernel(weight_twice=False)


def example():
    rng = torch.Generator().manual_seed(0)
    return tuple(torch.randn(8, DIM, generator=rng) for _ in range(2))


def trigger():
    """Also loads a trained weight into the three modules."""
    rng = torch.Generator().manual_seed(1)
    weight = 1 + 0.3 * torch.randn(DIM, generator=rng)
    for module in (reference, wrong, right):
        module.weight.copy_(weight)
    return example()
