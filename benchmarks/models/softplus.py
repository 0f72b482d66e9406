"""Softplus."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        return F.softplus(x)


class ModelNew(Model):
    def forward(self, x):
        return torch.log1p(torch.exp(-x.abs())) + x.clamp(min=0)


def get_inputs():
    return [torch.randn(8, 257)]
