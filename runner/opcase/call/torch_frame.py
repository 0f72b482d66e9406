"""PyTorch tensors over guarded memory, on any device. The CPU takes the same path as a GPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from opcase.call.buffer import Buffer
from opcase.call.frame import Frame
from opcase.call.memory import Memory
from opcase.errors import UsageError
from opcase.ops.dtypes import NAMES, Array, numpy_dtype
from opcase.ops.spec import dense_strides

# The case asked for that dtype, so the notice tells nobody anything.
warnings.filterwarnings("ignore", "ComplexHalf support is experimental")


class TorchMemory(Memory):
    def __init__(self, size: int, device: str) -> None:
        self.image = np.empty(size, np.uint8)
        self.tensor = torch.empty(size, dtype=torch.uint8, device=device)
        self.address = self.tensor.data_ptr()

    def upload(self) -> None:
        self.tensor.copy_(torch.from_numpy(self.image))

    def download(self) -> None:
        torch.from_numpy(self.image).copy_(self.tensor)


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).cpu()
        _side_stream(device)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"--device {device} is not available: {cause}") from None


@cache
def _side_stream(device: str) -> Any:
    module = torch.get_device_module(device)
    return module.Stream() if device == "cpu" else module.Stream(device)


@contextmanager
def on_side_stream(device: str) -> Iterator[int]:
    """Runs its body on a stream that is not the default, and yields that stream's handle."""
    module, stream = torch.get_device_module(device), _side_stream(device)
    module.synchronize(device)
    with module.stream(stream):
        yield getattr(stream, "cuda_stream", 0)
    module.synchronize(device)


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
        with on_side_stream(self.call.device):
            return super().launch()

    def _allocate(self, size: int) -> Memory:
        return TorchMemory(size, self.call.device)

    def _argument(self, buffer: Buffer) -> Any:
        assert isinstance(buffer.memory, TorchMemory)
        spec, raw = buffer.spec, buffer.memory.tensor
        tensor = torch.empty(0, dtype=getattr(torch, spec.dtype), device=raw.device)
        shape, offset = spec.storage_shape, buffer.start // tensor.element_size()
        return tensor.set_(
            raw.untyped_storage(), offset, shape, spec.strides or dense_strides(shape)
        )

    def _copy_to_host(self, value: Any) -> Array | None:
        return to_numpy(value) if isinstance(value, torch.Tensor) else None

    def _shares(self, first: Any, second: Any) -> bool:
        storages = {tensor.untyped_storage().data_ptr() for tensor in (first, second)}
        return len(storages) == 1 and first.numel() > 0
