"""A rotary embedding, with its angles in a buffer."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        frequencies = 100 ** -torch.linspace(0, 1, 8)
        self.register_buffer("angles", torch.outer(torch.arange(12), frequencies))

    def forward(self, x):
        first, second = x.chunk(2, -1)
        angles = self.angles.repeat(1, 2)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


class ModelNew(Model):
    def forward(self, x):
        turned = torch.complex(*x.float().chunk(2, -1)) * torch.exp(1j * self.angles.float())
        return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def get_inputs():
    return [torch.randn(2, 3, 12, 16)]
