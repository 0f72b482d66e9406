"""The KL divergence, a scalar."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, p, q):
        return F.kl_div(torch.log(p), q, reduction="batchmean")


class ModelNew(Model):
    def forward(self, p, q):
        return (q * (q.log() - p.log())).sum() / len(p)


def get_inputs():
    return [torch.randn(8, 64).softmax(-1), torch.randn(8, 64).softmax(-1)]
