"""A residual block."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.second = nn.Conv2d(6, 6, 3, padding=1)

    def forward(self, x):
        return F.relu(x + self.second(F.relu(self.norm(self.first(x)))))


class ModelNew(Model):
    def forward(self, x):
        inner = self.norm(self.first(x)).clamp(min=0)
        return self.second(inner).add(x).clamp(min=0)


def get_inputs():
    return [torch.randn(2, 6, 8, 8)]
