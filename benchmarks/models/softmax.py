"""Softmax over long rows."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=1)


class ModelNew(Model):
    def forward(self, x):
        weights = torch.exp(x - x.detach().amax(1, keepdim=True))
        return weights / weights.sum(1, keepdim=True)


def get_inputs():
    return [torch.rand(4, 2049)]
