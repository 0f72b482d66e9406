"""The mean squared error, a scalar."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, predictions, targets):
        return torch.mean((predictions - targets) ** 2)


class ModelNew(Model):
    def forward(self, predictions, targets):
        return F.mse_loss(predictions, targets)


def get_inputs():
    return [torch.randn(16, 130), torch.randn(16, 130)]
