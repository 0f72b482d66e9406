"""Batch normalisation while training."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(6)

    def forward(self, x):
        return self.norm(x)


class ModelNew(Model):
    def forward(self, x):
        norm = self.norm
        norm.num_batches_tracked += 1
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(x, *statistics, norm.weight, norm.bias, training=True)


def get_inputs():
    return [torch.rand(4, 6, 7, 9)]
