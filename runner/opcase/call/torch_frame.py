"""PyTorch tensors over guarded memory, on any device."""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from opcase.arrays.adapters.torch_tensors import can_stay, typed_view
from opcase.arrays.dtypes import DTYPES
from opcase.arrays.spec import TensorSpec, is_plain
from opcase.call.buffer import Buffer
from opcase.call.devices.accelerator import Accelerator, Unavailable
from opcase.call.devices.allocations import DeviceMemory
from opcase.call.devices.host import Device
from opcase.call.devices.pytorch import torch_device
from opcase.call.frame import Frame
from opcase.call.isolation import Switch
from opcase.call.tensor_memory import TensorMemory
from opcase.call.torch_allocations import GuardedAllocations
from opcase.findings import failure

# The case asked for that dtype, so the notice tells nobody anything.
warnings.filterwarnings("ignore", "ComplexHalf support is experimental")

# What a kernel allocates is guarded up to this many bytes, on top of twice its outputs'.
_SPARE_GUARDED_BYTES = 1 << 26
_COMPILER_CONFIG = "torch._dynamo.config"


def _compiler_switch(name: str) -> Switch:
    return Switch(
        lambda: getattr(sys.modules[_COMPILER_CONFIG], name),
        lambda value: setattr(sys.modules[_COMPILER_CONFIG], name, value),
    )


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each backend apart, which has no one name
        return None


def _set_matmul_precision(precision: str | None) -> None:
    if precision is not None:
        torch.set_float32_matmul_precision(precision)


# Past these limits torch.compile runs a function uncompiled, and a sweep passes them at once.
_NO_RECOMPILE_LIMITS = {
    _compiler_switch("cache_size_limit"): 1 << 30,
    _compiler_switch("accumulated_cache_size_limit"): 1 << 30,
}


class TorchFrame(Frame):
    """Gives a kernel tensors that are views of the buffers, on a stream of the device."""

    switches = (
        Switch(torch.get_default_dtype, torch.set_default_dtype),
        Switch(torch.is_grad_enabled, torch.set_grad_enabled),
        Switch(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        Switch(_matmul_precision, _set_matmul_precision),
    )
    thread_counts = (Switch(torch.get_num_threads, torch.set_num_threads),)
    _allocations: GuardedAllocations | None = None

    @staticmethod
    def switches_for_testing() -> dict[Switch, Any]:
        switches: dict[Switch, Any] = {}
        if _COMPILER_CONFIG in sys.modules:
            switches |= _NO_RECOMPILE_LIMITS
        if "triton.runtime.interpreter" in sys.modules:
            from opcase.call.triton_interpreter import AS_ON_A_GPU

            switches |= AS_ON_A_GPU
        return switches

    def _open(self, device: str) -> Device:
        try:
            return torch_device(device)
        except Unavailable as error:
            detail = f"PyTorch cannot run the kernel on --device {device}: {error.reason}"
            raise failure("device", detail) from None

    def _buffer(self, name: str, tensor: TensorSpec) -> Buffer:
        allocate = None
        if is_plain(tensor) and can_stay(tensor.dtype) and isinstance(self.device, Accelerator):
            allocate = partial(TensorMemory, self.device.driver, checks_copies=False)
        return Buffer(name, tensor, self.placement, self.device, allocate)

    def _argument(self, buffer: Buffer) -> Any:
        memory = buffer.memory
        raw = memory.handle if isinstance(memory, DeviceMemory) else torch.from_numpy(memory.image)
        return typed_view(raw, buffer.spec, memory.offset + buffer.start)

    def _invoke(self) -> Any:
        # A kernel without inputs has no other way to learn the device.
        default = nullcontext() if self.inputs else torch.device(self.device.name)
        if self.placement.guards_allocations and self._checks_memory:
            written = sum(DTYPES[t.dtype].bytes_for(t.size) for t in self.call.outputs.values())
            room = 2 * written + _SPARE_GUARDED_BYTES
            self._allocations = GuardedAllocations(self.device.kind, self.has_second_poison, room)
        guards = self._allocations or nullcontext()
        with default, self._running(), guards:
            return super()._invoke()

    def _check_memory(self, made: dict[str, Any]) -> None:
        super()._check_memory(made)
        if self._allocations:
            self._allocations.check_bands(made)
            self._poisoned |= {name for name in made if self._allocations.poisoned(made[name])}

    def _is_guarded(self, array: Any) -> bool:
        return self._allocations is not None and self._allocations.guards(array)

    def _wrong_place(self, array: Any) -> str:
        return "" if array.device.type == self.device.kind else str(array.device)

    def _allocation_of(self, array: Any) -> int:
        return int(array.untyped_storage().data_ptr())

    def _shares(self, first: Any, second: Any) -> bool:
        return bool(first.numel())
