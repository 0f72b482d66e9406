"""A leaky ReLU."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        return F.leaky_relu(x, 0.01)


class ModelNew(Model):
    def forward(self, x):
        return torch.where(x > 0, x, x * 0.01)


def get_inputs():
    return [torch.randn(8, 257)]
