"""A perceptron of three layers."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 10))

    def forward(self, x):
        return self.layers(x)


class ModelNew(Model):
    def forward(self, x):
        for layer in self.layers[:-1:2]:
            x = (x @ layer.weight.T + layer.bias).relu()
        return self.layers[-1](x)


def get_inputs():
    return [torch.randn(9, 40)]
