"""Collects what a family's translators make of the PyTorch calls in a `with` block."""

from typing import NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode


class Call(NamedTuple):
    op: str
    inputs: dict
    params: dict


class Translated(TorchDispatchMode):
    def __init__(self, translators):
        super().__init__()
        self.translators = translators
        self.calls = []

    def record(self, op, inputs, params=None, outputs=None):
        arrays = {name: tensor.detach().numpy().copy() for name, tensor in inputs.items()}
        self.calls.append(Call(op, arrays, params or {}))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if translator := self.translators.get(function.overloadpacket.__name__):
            translator(self.record, *args, **kwargs or {})
        return function(*args, **kwargs or {})
