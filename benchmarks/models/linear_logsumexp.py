"""A linear layer, a sigmoid and a log-sum-exp."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(48, 64)

    def forward(self, x):
        return torch.logsumexp(torch.sigmoid(self.linear(x)), dim=1)


class ModelNew(Model):
    def forward(self, x):
        return torch.sigmoid(self.linear(x)).exp().sum(1).log()


def get_inputs():
    return [torch.randn(20, 48)]
