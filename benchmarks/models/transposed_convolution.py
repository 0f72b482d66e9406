"""A transposed convolution, clamped and scaled."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.ConvTranspose2d(4, 5, 3, stride=2, padding=1)

    def forward(self, x):
        return torch.clamp(self.conv(x), -0.5, 0.5) / 3


class ModelNew(Model):
    def forward(self, x):
        return F.hardtanh(self.conv(x), -0.5, 0.5) * (1 / 3)


def get_inputs():
    return [torch.randn(2, 4, 6, 7)]
