"""A batch of products of positive matrices."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return torch.bmm(a, b)


class ModelNew(Model):
    def forward(self, a, b):
        return torch.einsum("bik,bkj->bij", a, b)


def get_inputs():
    return [torch.rand(3, 9, 128), torch.rand(3, 128, 11)]
