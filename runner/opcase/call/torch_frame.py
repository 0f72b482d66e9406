"""PyTorch tensors over guarded memory, on any device."""

import sys
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from opcase.arrays.adapters.torch_tensors import can_stay, typed_view
from opcase.arrays.spec import TensorSpec, is_plain
from opcase.call.allocations.of_torch import address_of, torch_allocations
from opcase.call.buffer import Allocate, Buffer, poison_byte
from opcase.call.devices.accelerator import Accelerator, Unavailable
from opcase.call.devices.allocations import DeviceMemory
from opcase.call.devices.host import Device
from opcase.call.devices.pytorch import torch_device
from opcase.call.frame import Frame
from opcase.call.isolation import Switch
from opcase.call.tensor_memory import TensorMemory
from opcase.findings import failure

# The case asked for that dtype, so the notice tells nobody anything.
warnings.filterwarnings("ignore", "ComplexHalf support is experimental")

_GRAPH_TREES = "torch._inductor.cudagraph_trees"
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
    _compiler_switch("recompile_limit"): 1 << 30,
    _compiler_switch("accumulated_recompile_limit"): 1 << 30,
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

    def _allocator(self, tensor: TensorSpec) -> Allocate | None:
        is_host_fence = self.placement.fence and self.device.is_host
        can_stay_here = is_plain(tensor) and can_stay(tensor.dtype) and not is_host_fence
        if can_stay_here and isinstance(self.device, Accelerator):
            return partial(TensorMemory, self.device.driver, checks_copies=False)
        return None

    def _argument(self, buffer: Buffer) -> Any:
        memory = buffer.memory
        raw = memory.handle if isinstance(memory, DeviceMemory) else torch.from_numpy(memory.image)
        return typed_view(raw, buffer.spec, memory.offset + buffer.start)

    def _invoke(self) -> Any:
        # A kernel without inputs has no other way to learn the device.
        default = nullcontext() if self.inputs else torch.device(self.device.name)
        if self._has_graph_trees():
            torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        with default, self._running():
            if self.guards_allocations:  # only now, on the stream of the call
                device = torch.device(self.device.name)
                self.allocations = torch_allocations(device, self.has_second_poison)
            with self.allocations:
                return super()._invoke()

    def _has_graph_trees(self) -> bool:
        """Whether torch.compile manages CUDA graphs here, as for mode="reduce-overhead"."""
        trees = sys.modules.get(_GRAPH_TREES)
        if trees is None or self.device.is_host:
            return False
        return trees.get_manager(self.device.index, create_if_none_exists=False) is not None

    def _may_keep_results(self) -> bool:
        """A graph's next run takes its outputs' memory back, and raises if that is still held."""
        return not self._has_graph_trees()

    def why_not_capturable(self) -> str:
        return "torch.compile captures graphs of its own here" if self._has_graph_trees() else ""

    def _poison(self, made: dict[str, Any], earlier: Iterable[Any]) -> None:
        """Not an input, nor a tensor that the kernel keeps, which an earlier call gave as well."""
        kept = {address_of(x) for x in (*self._given.values(), *earlier) if torch.is_tensor(x)}
        for name, tensor in made.items():
            is_dense = (
                isinstance(tensor, torch.Tensor) and tensor.is_contiguous() and tensor.numel()
            )
            if is_dense and address_of(tensor) not in kept:
                byte = poison_byte(self.call.outputs[name].dtype)
                tensor.detach().reshape(-1).view(torch.uint8).fill_(byte)
                self._poisoned.add(name)

    def _wrong_place(self, array: Any) -> str:
        return "" if array.device.type == self.device.kind else str(array.device)

    def _allocation_of(self, array: Any) -> int:
        return address_of(array)

    def _shares(self, first: Any, second: Any) -> bool:
        return bool(first.numel())
