"""Average pooling."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, x):
        return F.avg_pool1d(x, 4, stride=2)


class ModelNew(Model):
    def forward(self, x):
        return x.unfold(2, 4, 2).mean(-1)


def get_inputs():
    return [torch.randn(2, 5, 66)]
