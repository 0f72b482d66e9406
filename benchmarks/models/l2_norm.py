"""Rows scaled to unit length."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        return x / torch.norm(x, p=2, dim=1, keepdim=True)


class ModelNew(Model):
    def forward(self, x):
        return F.normalize(x, dim=1)


def get_inputs():
    return [torch.rand(5, 1000)]
