"""PyTorch's allocations. A dispatch mode sees those of Python, C++ and a backward pass alike."""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcase.arrays.adapters.torch_tensors import dtype_name
from opcase.arrays.trees import flat
from opcase.call.allocations import Allocations
from opcase.call.buffer import outside_damage, poison_byte
from opcase.call.memory import BAND
from opcase.findings import Failure

_UNFILLED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted"}) | {
    "new_empty",
    "new_empty_strided",
}
_FILLED = frozenset({"zeros", "zeros_like", "ones", "ones_like", "full", "full_like", "clone"}) | {
    "new_zeros",
    "new_ones",
    "new_full",
}
_RESIZING, _CUSTOM = "resizing", "custom"
# After so many more allocations or bytes, those that the kernel has dropped are checked and freed.
_MOST_KEPT, _MOST_KEPT_BYTES = 256, 1 << 26
# Watching so many ops takes longer than all the other checks of a call.
_LONG_CHAIN = 64
# The storage of every guarded tensor that lives, by its address. A kernel may keep a workspace
# from one call, and enlarge it in another.
_GUARDED = WeakValueDictionary[int, torch.UntypedStorage]()


class _Allocation(NamedTuple):
    """The bytes that hold a tensor of the kernel's and its bands."""

    raw: torch.Tensor
    shape: list[int]
    element: int
    maker: str
    band_byte: int


@cache
def _role_of(op: Any) -> str:
    """The name of an op that allocates, or how another must be treated; "" for most."""
    if not isinstance(op, torch._ops.OpOverload):
        return ""
    if op.namespace not in ("aten", "prims", "profiler"):
        return _CUSTOM
    name, _, overload = op.__name__.partition(".")
    if name in ("resize_", "resize_as_"):
        return _RESIZING
    return name if (name in _UNFILLED or name in _FILLED) and "out" not in overload else ""


def address_of(tensor: torch.Tensor) -> int:
    """Of its storage. Asking for the storage itself could keep that alive in a graph's pool."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def torch_allocations(device: torch.device, second_poison: bool) -> "TorchAllocations":
    kind = _hidden_from_dynamo() if "torch._dynamo" in sys.modules else TorchAllocations
    return kind(device, second_poison)


class TorchAllocations(TorchDispatchMode, Allocations):  # type: ignore[no-untyped-call]
    """While it is entered, PyTorch's factory functions give tensors between guard bands."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, second_poison: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._second_poison = device, second_poison
        self._stream = self._current_stream()
        # By the address of their storage.
        self._allocations: dict[int, _Allocation] = {}
        self._damaged: tuple[_Allocation, torch.Tensor] | None = None
        self._new = self._new_bytes = self._ops = 0
        # The names of the ops whose tensors it has guarded, and _CUSTOM if it has entered one.
        self._makers: set[str] = set()

    @property
    def are_worth_watching(self) -> bool:
        """Not in a long chain of PyTorch's own ops, with no `empty` for other code to fill."""
        is_chain = self._ops >= _LONG_CHAIN and self._makers <= _FILLED
        return bool(self._makers - {_CUSTOM}) and not is_chain

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would run the function uncompiled."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        role, kwargs = _role_of(op), kwargs or {}
        self._ops += 1
        if not role:
            return self._call_with_out(op, args, kwargs) if kwargs else op(*args)
        if role == _CUSTOM:
            return self._enter_custom(op, args, kwargs) if not types else op(*args, **kwargs)
        if role == _RESIZING:
            self._release(args[0])
            return op(*args, **kwargs)
        made = op(*args, **kwargs)
        return self._guarded(made, role) if self._can_guard(made) else made

    def _enter_custom(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A mode is off within an op that it handles, so it calls the op's kernel itself."""
        tensors = [x for x in flat([args, kwargs]) if isinstance(x, torch.Tensor)]
        if not tensors or not all(map(self._is_plain, tensors)):
            return op(*args, **kwargs)
        self._makers.add(_CUSTOM)
        key = torch._C._dispatch_key_for_device(self._device.type)
        with self:
            return op.redispatch(
                torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs
            )

    def _call_with_out(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch enlarges an `out` that is too small, which a guarded one does not allow."""
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            if "not resizable" not in str(error) or not sum(map(self._release, kwargs.values())):
                raise
        return op(*args, **kwargs)

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
            return False
        is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_conj())
        return is_dense and tensor.device.type == self._device.type

    def _current_stream(self) -> object:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def _can_guard(self, tensor: torch.Tensor) -> bool:
        """Another stream may be one that a graph is recorded on, whose pool counts its tensors."""
        if not (self._is_plain(tensor) and tensor.numel()) or tensor.is_neg():
            return False
        if tensor.is_cpu:
            return not (tensor.is_pinned() or torch._C._is_tracing())
        return self._current_stream() == self._stream

    def _guarded(self, made: torch.Tensor, maker: str) -> torch.Tensor:
        size, byte = (
            made.untyped_storage().nbytes(),
            poison_byte(dtype_name(made.dtype), self._second_poison),
        )
        if self._new >= _MOST_KEPT or self._new_bytes > _MOST_KEPT_BYTES:
            self._drop_unused()
        raw = torch.full([size + 2 * BAND], byte, dtype=torch.uint8, device=made.device)
        # A storage of its own, so that the tensor has the offset 0 that it would have had.
        storage = raw.untyped_storage()[BAND : BAND + size]
        tensor = made.new_empty(0).set_(storage, 0, made.shape, made.stride())
        if maker in _FILLED:
            tensor.copy_(made)
        _GUARDED[storage.data_ptr()] = storage
        self._allocations[storage.data_ptr()] = _Allocation(
            raw, list(made.shape), made.element_size(), maker, byte
        )
        self._makers.add(maker)
        self._new, self._new_bytes = self._new + 1, self._new_bytes + size
        return tensor

    def _drop_unused(self) -> None:
        unused = [address for address in self._allocations if address not in _GUARDED]
        self._look_at([self._allocations.pop(at) for at in unused])
        self._new = self._new_bytes = 0

    def _release(self, tensor: Any) -> bool:
        """Move a guarded tensor to ordinary memory. False if it is not one."""
        if not (isinstance(tensor, torch.Tensor) and self._is_plain(tensor)):
            return False
        if address_of(tensor) not in _GUARDED:
            return False
        storage = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
        # An op that has failed to enlarge it has left it the larger shape.
        storage.resize_(max(storage.nbytes(), tensor.nbytes))
        tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return True

    def _holding(self, tensor: Any) -> _Allocation | None:
        is_plain = isinstance(tensor, torch.Tensor) and self._is_plain(tensor)
        return self._allocations.get(address_of(tensor)) if is_plain else None

    def guards(self, array: Any) -> bool:
        return self._holding(array) is not None

    def poisoned(self, array: Any) -> bool:
        allocation = self._holding(array)
        return allocation is not None and allocation.maker in _UNFILLED

    def _look_at(self, allocations: list[_Allocation]) -> None:
        """Remembers the first whose bands were written, and where. It waits for the device once."""
        if not allocations or self._damaged:
            return
        bands = [band for each in allocations for band in (each.raw[:BAND], each.raw[-BAND:])]
        poison = torch.tensor([[each.band_byte] for each in allocations], dtype=torch.uint8)
        changes = torch.cat(bands).view(len(allocations), -1) != poison.to(bands[0].device)
        if changes.any():
            first = int(changes.any(dim=1).nonzero()[0])
            self._damaged = allocations[first], changes[first].nonzero()

    def check_bands(self, outputs: Mapping[str, Any]) -> None:
        self._look_at(list(self._allocations.values()))
        if self._damaged:
            allocation, changed = self._damaged
            name = next((n for n, x in outputs.items() if self._holding(x) is allocation), "")
            words = f"the output {name}" if name else f"a tensor of shape {allocation.shape}"
            words += f", which the kernel made with {allocation.maker},"
            before, after = BAND - int(changed[0]), int(changed[-1]) + 1 - BAND
            raise Failure(outside_damage(words, name, before, after, allocation.element))


@cache
def _hidden_from_dynamo() -> type[TorchAllocations]:
    """Compiled code calls ops too, and the compiler would then trace the mode's own code."""
    disable: Any = torch.compiler.disable

    class Hidden(TorchAllocations):  # type: ignore[no-untyped-call]
        __torch_dispatch__ = disable(TorchAllocations.__torch_dispatch__)

    return Hidden
