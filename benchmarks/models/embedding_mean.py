"""The mean of embedded tokens."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 24)

    def forward(self, tokens):
        return self.table(tokens).mean(1)


class ModelNew(Model):
    def forward(self, tokens):
        return F.embedding_bag(tokens, self.table.weight, mode="mean")


def get_inputs():
    return [torch.randint(0, 50, (6, 9))]
