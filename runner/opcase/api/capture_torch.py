"""Watching PyTorch's dispatcher for the ops that the families can translate."""

import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcase.api.recorder import Recorder
from opcase.ops.registry import registry

# Under inference_mode these arrive whole, rather than as the ops that they are made of.
_COMPOSITE = re.compile(
    r"conv(_transpose)?[123]d|_convolution_mode|linear|matmul|einsum|fft_i?[rh]?fft[2n]?"
    r"|batch_norm|_batch_norm_impl_index"
)
_COMPOSITE_KEY = torch._C.DispatchKey.CompositeImplicitAutograd


class Watcher(TorchDispatchMode):
    """While it is entered, it offers each ATen call to the families and then runs it."""

    # Without this, torch.cond and flex_attention raise.
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder
        self._translators = registry.translators("torch_calls", "CALLS")

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would run eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        # A tensor subclass may run something else, and a tracer would record the translators' work.
        is_plain = isinstance(func, torch._ops.OpOverload) and not types
        if not is_plain or torch._C._get_tracing_state():
            return func(*args, **kwargs)
        is_composite = _COMPOSITE.fullmatch(name) and "out" not in kwargs
        if is_composite and func.has_kernel_for_dispatch_key(_COMPOSITE_KEY):
            # The very kernel that PyTorch would run, so the results are the same.
            with self:
                return func._op_dk(_COMPOSITE_KEY, *args, **kwargs)
        for translate in self._translators.get(name, ()):
            with self._recorder.harmless(f"aten::{name}"):
                translate(self._recorder.record, *args, **kwargs)
        return func(*args, **kwargs)
