"""One minus the cosine similarity, a scalar."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, a, b):
        return torch.mean(1 - F.cosine_similarity(a, b, dim=1))


class ModelNew(Model):
    def forward(self, a, b):
        return 1 - (F.normalize(a, dim=1) * F.normalize(b, dim=1)).sum(1).mean()


def get_inputs():
    return [torch.randn(12, 80), torch.randn(12, 80)]
