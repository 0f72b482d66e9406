"""A long sum of positive values."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return x.sum(1)


class ModelNew(Model):
    def forward(self, x):
        return x.float().cumsum(1)[:, -1].to(x.dtype)


def get_inputs():
    return [torch.rand(3, 4096, 5)]
