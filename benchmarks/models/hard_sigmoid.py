"""A hard sigmoid."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        return F.hardsigmoid(x)


class ModelNew(Model):
    def forward(self, x):
        return (x + 3).clamp(0, 6) / 6


def get_inputs():
    return [torch.randn(8, 257)]
