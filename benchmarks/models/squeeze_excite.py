"""A squeeze-and-excitation block."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.squeeze, self.excite = nn.Linear(12, 4), nn.Linear(4, 12)

    def forward(self, x):
        gate = self.excite(F.relu(self.squeeze(x.mean((2, 3)))))
        return x * torch.sigmoid(gate)[:, :, None, None]


class ModelNew(Model):
    def forward(self, x):
        gate = self.excite(self.squeeze(F.adaptive_avg_pool2d(x, 1).flatten(1)).relu())
        return x / (1 + torch.exp(-gate))[:, :, None, None]


def get_inputs():
    return [torch.randn(2, 12, 5, 5)]
