"""A recurrent layer."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(10, 16)

    def forward(self, x):
        return self.gru(x)[0]


class ModelNew(Model):
    def forward(self, x):
        state, outputs = None, []
        for step in x.split(1):
            output, state = self.gru(step, state)
            outputs.append(output)
        return torch.cat(outputs)


def get_inputs():
    return [torch.randn(5, 3, 10)]
