"""A gated feed-forward block."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 80, bias=False), nn.Linear(32, 80, bias=False)
        self.down = nn.Linear(80, 32, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class ModelNew(Model):
    def forward(self, x):
        gate, up = F.linear(x, torch.cat([self.gate.weight, self.up.weight])).chunk(2, -1)
        return self.down(gate * torch.sigmoid(gate) * up)


def get_inputs():
    return [torch.randn(2, 7, 32)]
