"""Layer normalisation."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(96)
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.norm(x)


class ModelNew(Model):
    def forward(self, x):
        wide = x.float() - x.float().mean(-1, keepdim=True)
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.norm.eps)
        return wide.to(x.dtype) * self.norm.weight + self.norm.bias


def get_inputs():
    return [torch.randn(4, 5, 96)]
