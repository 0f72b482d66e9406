"""The hinge loss, a scalar."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, scores, signs):
        return torch.mean(torch.clamp(1 - scores * signs, min=0))


class ModelNew(Model):
    def forward(self, scores, signs):
        return F.relu(1 - scores * signs).sum() / scores.numel()


def get_inputs():
    return [torch.randn(300), torch.randint(0, 2, (300,)) * 2.0 - 1]
