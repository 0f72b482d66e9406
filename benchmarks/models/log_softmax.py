"""The logarithm of a softmax."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.log_softmax(x, dim=1)


class ModelNew(Model):
    def forward(self, x):
        return x - torch.logsumexp(x, 1, keepdim=True)


def get_inputs():
    return [torch.randn(6, 300)]
