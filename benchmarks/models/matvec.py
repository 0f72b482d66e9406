"""A matrix times a vector."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, v):
        return a @ v


class ModelNew(Model):
    def forward(self, a, v):
        return (a.float() * v.float()).sum(-1).to(a.dtype)


def get_inputs():
    return [torch.randn(37, 512), torch.randn(512)]
