"""A 3-D convolution, Mish and a global mean."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(3, 8, 3)

    def forward(self, x):
        return F.mish(self.conv(x)).mean((2, 3, 4))


class ModelNew(Model):
    def forward(self, x):
        y = self.conv(x)
        y = y * torch.tanh(F.softplus(y))
        return F.adaptive_avg_pool3d(y.float(), 1).flatten(1).to(x.dtype)


def get_inputs():
    return [torch.randn(3, 3, 6, 6, 7)]
