"""Watching PyTorch's dispatcher for the ops that the families can translate."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcase.ops.registry import registry
from opcase.workflows.recorder import Recorder

# Under inference_mode these arrive whole, rather than as the ops that they are made of.
_COMPOSITES = ("conv1d", "conv2d", "conv3d", "linear", "matmul", "softmax", "layer_norm")
_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


class Watcher(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder
        self._translators = registry.translators("torch_calls", "CALLS")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        is_composite = name in _COMPOSITES and "out" not in kwargs and name not in self._translators
        if is_composite and func.has_kernel_for_dispatch_key(_COMPOSITE_KEY):
            # The very kernel that PyTorch would run, so the results are the same.
            with self:
                return func._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        for translate in self._translators.get(name, ()):
            with self._recorder.harmless(f"aten::{name}"):
                translate(self._recorder.record, *args, **kwargs)
        return func(*args, **kwargs)
