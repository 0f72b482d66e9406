"""A depthwise convolution, then a pointwise one."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(6, 6, 3, padding=1, groups=6)
        self.pointwise = nn.Conv2d(6, 10, 1, bias=False)

    def forward(self, x):
        return self.pointwise(self.depthwise(x))


class ModelNew(Model):
    def forward(self, x):
        weight = self.pointwise.weight[:, :, 0, 0]
        return torch.einsum("nchw,oc->nohw", self.depthwise(x), weight)


def get_inputs():
    return [torch.rand(2, 6, 9, 9)]
