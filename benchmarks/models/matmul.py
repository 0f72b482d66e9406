"""A matrix product."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, a, b):
        return a @ b


class ModelNew(Model):
    def forward(self, a, b):
        return (a[:, :32].float() @ b[:32].float() + a[:, 32:].float() @ b[32:].float()).to(a.dtype)


def get_inputs():
    return [torch.randn(33, 70), torch.randn(70, 17)]
