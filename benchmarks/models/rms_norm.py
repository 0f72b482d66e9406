"""RMS normalisation, with the casts that model code has."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(128))

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


class ModelNew(Model):
    def forward(self, x):
        return F.rms_norm(x, (128,), self.weight, 1e-6)


def get_inputs():
    return [torch.randn(7, 128)]
