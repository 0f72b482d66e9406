"""A product of lower triangular matrices."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return torch.tril(a @ b)


class ModelNew(Model):
    def forward(self, a, b):
        return (b.T @ a.T).triu().T


def get_inputs():
    return [torch.randn(24, 24).tril(), torch.randn(24, 24).tril()]
