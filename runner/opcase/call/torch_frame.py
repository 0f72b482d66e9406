"""PyTorch tensors over guarded memory, on any device."""

import warnings
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from opcase.call.buffer import Buffer
from opcase.call.device import DeviceMemory, on_side_stream
from opcase.call.frame import Frame
from opcase.call.memory import Memory
from opcase.errors import Failure
from opcase.ops.dtypes import NAMES, Array, numpy_dtype
from opcase.ops.spec import dense_strides

# The case asked for that dtype, so the notice tells nobody anything.
warnings.filterwarnings("ignore", "ComplexHalf support is experimental")


def to_numpy(tensor: torch.Tensor) -> Array | None:
    """A dense host copy, bit for bit; None for a dtype that cases lack."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in NAMES:
        return None
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach())
    if not dense.numel():
        return np.empty(tuple(tensor.shape), numpy_dtype(name))
    return dense.view(torch.uint8).numpy().view(numpy_dtype(name)).reshape(tuple(tensor.shape))


class TorchFrame(Frame):
    def launch(self) -> Any:
        # A kernel without inputs has no other way to learn the device.
        default = nullcontext() if self.inputs else torch.device(self.call.device)
        with default, on_side_stream(self.call.device, self._late_memories()):
            return super().launch()

    def _allocate(self, size: int) -> Memory:
        return DeviceMemory(size, self.call.device)

    def _argument(self, buffer: Buffer) -> Any:
        assert isinstance(buffer.memory, DeviceMemory)
        spec, raw = buffer.spec, buffer.memory.tensor
        tensor = torch.empty(0, dtype=getattr(torch, spec.dtype), device=raw.device)
        shape, offset = spec.storage_shape, buffer.start // tensor.element_size()
        return tensor.set_(
            raw.untyped_storage(), offset, shape, spec.strides or dense_strides(shape)
        )

    def _checked(self, name: str, value: Any) -> Array:
        wanted = torch.device(self.call.device)
        if isinstance(value, torch.Tensor) and value.device.type != wanted.type:
            raise Failure(
                "dtype", f"{name} is on the device {value.device}, but must be on {wanted}"
            )
        return super()._checked(name, value)

    def _copy_to_host(self, value: Any) -> Array | None:
        return to_numpy(value) if isinstance(value, torch.Tensor) else None

    def _shares(self, first: Any, second: Any) -> bool:
        storages = {tensor.untyped_storage().data_ptr() for tensor in (first, second)}
        return len(storages) == 1 and first.numel() > 0
