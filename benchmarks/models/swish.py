"""Swish."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class ModelNew(Model):
    def forward(self, x):
        return F.silu(x)


def get_inputs():
    return [torch.randn(8, 257)]
