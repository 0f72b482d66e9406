"""Cross entropy, a scalar."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


class ModelNew(Model):
    def forward(self, logits, labels):
        chosen = logits.gather(1, labels[:, None])[:, 0]
        return (torch.logsumexp(logits, 1) - chosen).mean()


def get_inputs():
    return [torch.randn(24, 100), torch.randint(0, 100, (24,))]
