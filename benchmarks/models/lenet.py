"""A small image classifier."""

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 5), nn.Conv2d(4, 8, 3)
        self.classify = nn.Linear(72, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.classify(x.view(len(x), -1))


class ModelNew(Model):
    def forward(self, x):
        x = F.max_pool2d(self.first(x), 2).relu()
        x = F.max_pool2d(self.second(x), 2).relu()
        return self.classify(x.flatten(1))


def get_inputs():
    return [torch.rand(3, 1, 20, 20)]
