"""Guard bands and poison for the tensors that a kernel allocates, as in torch.empty_like(x)."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from opcase.call.buffer import outside_damage, poison_byte
from opcase.call.memory import BAND
from opcase.findings import Failure

_UNFILLED = {torch.empty, torch.empty_like, torch.empty_strided}
_UNFILLED |= {torch.Tensor.new_empty, torch.Tensor.new_empty_strided}
_FILLED = {torch.zeros, torch.zeros_like, torch.ones, torch.ones_like, torch.full, torch.full_like}
_FILLED |= {torch.Tensor.new_zeros, torch.Tensor.new_ones, torch.Tensor.new_full}
_FILLED |= {torch.clone, torch.Tensor.clone}
# Each is kept until the call is over, so a kernel that allocates in a loop must not have them all.
_MOST_GUARDED = 64
_RESIZING = (torch.Tensor.resize_, torch.Tensor.resize_as_)
_WATCHED = frozenset({*_UNFILLED, *_FILLED, *_RESIZING})


class _Allocation(NamedTuple):
    """A kernel's tensor, and the bytes that hold it and its bands."""

    tensor: torch.Tensor
    raw: torch.Tensor
    maker: str
    band_byte: int
    is_poisoned: bool


class GuardedAllocations(TorchFunctionMode):
    """While it is entered, PyTorch's factory functions give tensors between guard bands."""

    def __init__(self, device_kind: str, second_poison: bool, most_bytes: int) -> None:
        super().__init__()
        self._device_kind, self._second_poison = device_kind, second_poison
        self._room = most_bytes
        # By the address of their storage.
        self._allocations: dict[int, _Allocation] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not (kwargs or function in _WATCHED):
            return function(*args, **kwargs)
        return self._call(function, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _RESIZING:
            self._release(args[0])
        if "out" in kwargs:
            return self._call_with_out(function, args, kwargs)
        result = function(*args, **kwargs)
        if (function in _UNFILLED or function in _FILLED) and self._can_guard(result):
            return self._guarded(result, function)
        return result

    def _call_with_out(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch enlarges an `out` that is too small, which a guarded one does not allow."""
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            outputs = kwargs["out"] if isinstance(kwargs["out"], tuple | list) else [kwargs["out"]]
            if not sum(map(self._release, outputs)):
                raise
        return function(*args, **kwargs)

    def _can_guard(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not torch.Tensor or not torch._C._has_storage(tensor):
            return False
        if (
            tensor.requires_grad
            or tensor.is_quantized
            or tensor.is_nested
            or torch._C._is_tracing()
        ):
            return False
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.is_conj():
            return False
        fits = 0 < tensor.untyped_storage().nbytes() <= self._room
        is_here = tensor.device.type == self._device_kind and not tensor.is_pinned()
        return fits and is_here and len(self._allocations) < _MOST_GUARDED

    def _guarded(self, made: torch.Tensor, function: Any) -> torch.Tensor:
        size = made.untyped_storage().nbytes()
        byte = poison_byte(str(made.dtype).removeprefix("torch."), self._second_poison)
        raw = torch.full([size + 2 * BAND], byte, dtype=torch.uint8, device=made.device)
        # A storage of its own, so that the tensor has the offset 0 that it would have had.
        storage = raw.untyped_storage()[BAND : BAND + size]
        tensor = made.new_empty(0).set_(storage, 0, made.shape, made.stride())
        if function in _FILLED:
            tensor.copy_(made)
        self._room -= size
        self._allocations[storage.data_ptr()] = _Allocation(
            tensor, raw, function.__name__, byte, function in _UNFILLED
        )
        return tensor

    def _release(self, tensor: Any) -> bool:
        """Move a guarded tensor to ordinary memory. False if it is not one."""
        allocation = self._holding(tensor)
        if allocation is None or allocation.tensor is not tensor:
            return False
        copy = tensor.clone()
        tensor.set_(copy.untyped_storage(), 0, copy.shape, copy.stride())
        return True

    def _holding(self, tensor: Any) -> _Allocation | None:
        if not (isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor)):
            return None
        return self._allocations.get(tensor.untyped_storage().data_ptr())

    def guards(self, tensor: Any) -> bool:
        return self._holding(tensor) is not None

    def poisoned(self, tensor: Any) -> bool:
        allocation = self._holding(tensor)
        return allocation is not None and allocation.is_poisoned

    def check_bands(self, outputs: dict[str, Any]) -> None:
        allocations = list(self._allocations.values())
        changes = [
            torch.cat([each.raw[:BAND], each.raw[-BAND:]]) != each.band_byte for each in allocations
        ]
        if not changes or not torch.cat(changes).any():  # one wait for the device
            return
        for allocation, is_changed in zip(allocations, changes, strict=True):
            changed = is_changed.nonzero()
            if not len(changed):
                continue
            made, name = allocation.tensor, ""
            words = f"a tensor of shape {list(made.shape)}"
            for output, tensor in outputs.items():
                if self._holding(tensor) is allocation:
                    name, words = output, f"the output {output}"
            words += f", which the kernel made with {allocation.maker},"
            before, after = BAND - int(changed[0]), int(changed[-1]) + 1 - BAND
            raise Failure(outside_damage(words, name, before, after, made.element_size()))
