"""A transformer's encoder layer."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)

    def forward(self, x):
        return self.layer(x)


class ModelNew(Model):
    def forward(self, x):
        layer = self.layer
        x = layer.norm1(x + layer.self_attn(x, x, x)[0])
        return layer.norm2(x + layer.linear2(layer.linear1(x).relu()))


def get_inputs():
    return [torch.randn(2, 9, 32)]
