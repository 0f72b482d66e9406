"""The buffers of one call, and the calling convention that each framework refines."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np

from opcase.arrays.adapters import adapter_for
from opcase.arrays.dtypes import INTEGERS, PACKED, Array, numpy_dtype, widened
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.arrays.neutral import Placed, to_host
from opcase.arrays.packing import PACKED_FORMS
from opcase.arrays.resident import Resident, placed_arrays
from opcase.arrays.spec import (
    TensorSpec,
    as_stored,
    block_of,
    element_shape,
    from_storage,
    is_plain,
    overlaps,
)
from opcase.call.allocations import Allocations
from opcase.call.buffer import Allocate, Buffer, Placement, poison_values
from opcase.call.devices import open_device
from opcase.call.devices.host import Device, Graph
from opcase.call.devices.timer import Timer
from opcase.call.hollow import HollowBuffer
from opcase.call.isolation import Isolation, Switch
from opcase.errors import Refusal, Skip, user_traceback
from opcase.findings import MODIFIED, Failure, Finding, failure
from opcase.machine import machine_memory
from opcase.ops.call import Call
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors, name_outputs

_MOST_KEPT_ELEMENTS = 1 << 22
# Allocators align a workspace whatever its size, so a kernel may count on that.
_WORKSPACE_ALIGNMENT = 64


class Frame:
    """Calls a kernel on guarded buffers: `load`, then `run`, as often as needed."""

    # What its kernels may return besides their library's arrays.
    other_array_types: ClassVar[tuple[type[Any], ...]] = ()
    # The library's settings that a kernel might change for everyone.
    switches: ClassVar[tuple[Switch, ...]] = (Switch(np.geterr, lambda how: np.seterr(**how)),)
    # Its own numbers of threads.
    thread_counts: ClassVar[tuple[Switch, ...]] = ()
    # What the last call in this process returned. Holding it keeps its memory from being reused.
    _earlier: ClassVar[WeakKeyDictionary[Kernel, list[Any]]] = WeakKeyDictionary()

    def __init__(
        self,
        kernel: Kernel,
        call: Call,
        device: str,
        placement: Placement,
        unchecked: frozenset[str],
        earlier: "Frame | None" = None,
    ) -> None:
        """It shares those buffers of an `earlier` frame that lie as its own would."""
        if kernel.alignment:
            placement = placement._replace(alignment=kernel.alignment)
        self._shareable = {buffer.name: buffer for buffer in earlier._buffers} if earlier else {}
        self.kernel, self.call, self.placement = kernel, call, placement
        self.device, self._adapter = self._open(device), adapter_for(kernel.framework)
        self._unchecked = unchecked
        self._checks_memory = "memory" not in unchecked
        self._checks_float_state = "float-state" not in unchecked
        self._workspace: Buffer | None = None
        # Whether what the kernel allocates is to get guard bands, and those of its latest call.
        self.guards_allocations = placement.guards_allocations and self._checks_memory
        self.allocations = Allocations()
        self._graph: Graph | None = None
        # Whoever times the calls may set this.
        self.timer: Timer | None = None
        # Of the latest call.
        self.seconds = 0.0
        self.warnings: list[str] = []
        # The outputs that it returned in memory which had no guard bands.
        self.unguarded: list[str] = []

        self.inputs: dict[str, Buffer] = {}
        for name, tensor in call.inputs.items():
            self.inputs[name] = self.inputs.get(call.buffer_of(name)) or self._buffer(name, tensor)
        self.outputs = {
            name: self.inputs.get(call.aliases.get(name, "")) or self._buffer(name, tensor)
            for name, tensor in call.outputs.items()
            if (kernel.takes_out and name not in call.op.open_outputs)
            or name in (*call.aliases, *kernel.buffers)
        }
        self._by_keyword = {
            name: self.outputs.get(name) or self._buffer(name, tensor)
            for name, tensor in kernel.buffers.items()
        }
        self._written = list((self.outputs | self._by_keyword).values())
        self._clobbered = [self.inputs[name] for name in kernel.clobbered if name in self.inputs]
        self._buffers: list[Buffer] = list(dict.fromkeys([*self._written, *self.inputs.values()]))

    def _buffer(self, name: str, tensor: TensorSpec) -> Buffer:
        old = self._shareable.get(name)
        if old and (old.tensor, old.place) == (tensor, self.placement.of(name)):
            return old
        kind = HollowBuffer if name in self.call.hollow else Buffer
        return kind(name, tensor, self.placement, self.device, self._allocator(tensor))

    @property
    def buffer_names(self) -> list[str]:
        return [buffer.name for buffer in self._buffers]

    def another(self) -> Self:
        """For the same call, with buffers of its own."""
        placement = self.placement._replace(guards_allocations=False)
        return type(self)(self.kernel, self.call, self.device.name, placement, self._unchecked)

    def load(
        self,
        inputs: Tensors,
        *,
        second_poison: bool = False,
        config: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        """`params` take the place of the call's, and may differ from those only in a seed."""
        self.params = params or self.call.params
        self.config = config or self.kernel.every_config[0]
        self.allocations = Allocations()
        self._fill(inputs, second_poison)
        self._workspace = None
        self._prepare(second_poison)
        # Only now, since one allocation may lie over another.
        for buffer in self._buffers:
            buffer.memory.check_upload()

    def _fill(self, inputs: Tensors, second_poison: bool) -> None:
        self.loaded, self.has_second_poison = inputs, second_poison
        # The outputs that start as poison.
        self._poisoned = self.outputs.keys() - self.call.op.zeroed
        for name, buffer in self.inputs.items():
            buffer.load(placed_arrays(inputs)[name], second_poison)
        for buffer in self._written:
            if self.inputs.get(buffer.name) is not buffer:
                buffer.load(self._first_values(buffer), second_poison)

    def _reserve_workspace(self, size: int, second_poison: bool) -> Buffer:
        if size > machine_memory():
            raise failure("memory", f"the kernel asks for a workspace of {size} bytes")
        alignment = math.lcm(_WORKSPACE_ALIGNMENT, self.kernel.alignment or 1)
        placement = self.placement._replace(misaligned=frozenset(), alignment=alignment)
        self._workspace = Buffer("", TensorSpec((size,), "uint8"), placement, self.device)
        self._workspace.load(None, second_poison, like="float32")
        self._workspace.memory.check_upload()
        return self._workspace

    def _first_values(self, output: Buffer) -> Array | None:
        if output.name in self.call.op.zeroed - self.call.hollow:
            return np.zeros(output.tensor.shape, numpy_dtype(output.tensor.dtype))
        return None

    def unwritten(self, name: str) -> Placed | None:
        """What an output holds where the latest call did not write it, if that is known."""
        if self.call.aliases.get(name) in self.inputs:
            return placed_arrays(self.loaded)[self.call.aliases[name]]
        tensor = self.call.outputs[name]
        has_unknown_shape = tensor.dtype in PACKED and name in self.call.op.open_outputs
        if name in self._poisoned and not has_unknown_shape:
            return poison_values(tensor, self.has_second_poison)
        return None

    def restore_in_place(self) -> None:
        """Put back what a call reads and then changes."""
        for name in self.outputs.keys() & {*self.call.aliases, *self.call.op.zeroed}:
            self.outputs[name].restore()
        for buffer in self._clobbered:
            buffer.restore()

    def call_unwatched(self) -> None:
        """From any thread, with no checks and none of the isolation that `launch` has."""
        self.restore_in_place()
        self._invoke()

    def run(self) -> Tensors:
        """The kernel's outputs for what was loaded. Raises its Refusal, or a Failure."""
        self.warnings = []
        try:
            returned = self.launch()
        except Refusal as refusal:
            self._check_untouched(refusal)
            raise
        return {} if self.call.hollow else self.collect(returned)

    def capture(self) -> Callable[[Tensors], Tensors]:
        """Records the loaded call as a graph. Gives a function that replays it on other values."""
        # A first call on these buffers compiles and allocates what a capture could not.
        warm = self.launch()
        earlier = {} if self.kernel.takes_out else self._named(warm)
        self._graph, self.guards_allocations, self.allocations = Graph(), False, Allocations()
        try:
            returned = self.launch()
        finally:
            graph, self._graph = self._graph, None
        made = {} if self.kernel.takes_out else self._named(returned)

        def replay(inputs: Tensors) -> Tensors:
            self._fill(inputs, second_poison=False)
            if self._workspace:
                self._workspace.load(None, second_poison=False, like="float32")
            self._poison(made, earlier.values())
            with self.device.running():
                graph.replay()
            return self.collect(returned)

        return replay

    def launch(self) -> Any:
        """The call alone, which has finished on the device when this returns."""
        with Isolation(self.kernel, self._checks_float_state):
            started = time.perf_counter()
            try:
                returned = self._invoke()
            except (KeyboardInterrupt, Failure, Refusal, Skip):
                raise
            except BaseException as error:
                raise self._meaning_of(error) from None
            self.seconds = time.perf_counter() - started
        return returned

    def _meaning_of(self, error: BaseException) -> Refusal | Failure:
        for raised, refusal in self.kernel.refusals.items():
            if isinstance(error, raised):
                return refusal(str(error))
        detail = f"the kernel raised {user_traceback(error)}"
        if self.kernel.framework == "numpy" != self.call.op.framework:
            theirs = self.call.op.framework
            detail += f'\nit gets NumPy arrays, unless it declares framework="{theirs}"'
        if "None" in str(error) and (advice := self.kernel.how_to_require(self.call)):
            detail += f"\n{advice}"
        return failure("exception", detail, kind=type(error).__name__)

    def _check_untouched(self, refusal: Refusal) -> None:
        try:
            for buffer in self._buffers:
                if buffer in self._written:
                    buffer.check_untouched("output")
                elif self._checks_memory and (finding := self._modification(buffer)):
                    raise Failure(finding)
        except Failure as damage:
            detail = (
                f"the kernel refused with {refusal.status} ({refusal}), which must leave the "
                f"outputs untouched, but {damage}"
            )
            raise Failure(damage.finding._replace(detail=detail, kind=refusal.status)) from None

    def collect(self, returned: Any) -> Tensors:
        """The outputs of a launch, with their dims as the case lists them."""
        made = {} if self.kernel.takes_out else self._named(returned)
        made = {name: self._as_array(name, value) for name, value in made.items()}
        stored = {name: self._checked_copy(name, value) for name, value in made.items()}
        for name, buffer in self._buffered_outputs().items():
            if name not in stored:
                stored[name] = buffer.take()
        if self._checks_memory:
            self._check_memory(made)
        outputs = {}
        for name, tensor in self.call.outputs.items():
            if is_plain(tensor):
                outputs[name] = stored[name]
                continue
            values = to_host(stored[name])
            if block_of(tensor) and widened(from_storage(tensor, values, padding=True)).any():
                detail = f"{name}: the padded channels of {tensor.layout} must be zero"
                raise failure("values", detail, tensor=name)
            outputs[name] = as_stored(tensor, from_storage(tensor, values))
            if overlaps(tensor):
                self.warnings.append(f"the strides of {name} may overlap; the last element wins")
        return Resident(outputs)

    def _check_memory(self, made: dict[str, Any]) -> None:
        """`made` has the outputs that the kernel returned."""
        if self._workspace:
            self._workspace.check_surroundings("workspace")
        modified = []
        for buffer in self._buffers:
            if buffer in self._written:
                buffer.check_surroundings("output")
            elif finding := self._modification(buffer):
                modified.append(finding)
        if modified:
            raise Failure(modified[0]._replace(others=tuple(modified[1:])))
        self.allocations.check_bands(made)
        self._poisoned |= {name for name in made if self.allocations.poisoned(made[name])}
        if made:
            self._warn_of_aliases(made)
        own = [name for name in made if name not in self.outputs and self.call.outputs[name].size]
        self.unguarded = [name for name in own if not self.allocations.guards(made[name])]

    def _modification(self, buffer: Buffer) -> Finding | None:
        """How an input was changed, if it may not be. Raises Failure for a write beside it."""
        if buffer in self._clobbered:
            buffer.check_surroundings("input")
            return None
        try:
            buffer.check_untouched("input")
        except Failure as error:
            if error.finding.kind != MODIFIED:
                raise
            how = FRAMEWORKS[self.kernel.framework].clobbering.format(name=buffer.name)
            detail = f"{error.finding.detail}\n  if that is meant, {how}"
            return error.finding._replace(detail=detail)
        return None

    def _named(self, returned: Any) -> dict[str, Any]:
        if returned is None:
            raise failure("shape", "the kernel returned None; return the outputs, or take `out`")
        try:
            return name_outputs(self.call.op, self.call.spec, returned)
        except ValueError as error:
            raise failure("shape", f"the kernel {error}") from None

    def _as_array(self, name: str, value: Any) -> Any:
        if not isinstance(value, (*self._adapter.array_types, *self.other_array_types)):
            wanted = f"{self.kernel.framework} array"
            detail = f"{name}: the kernel returned {type(value).__name__}, not a {wanted}"
            raise failure("dtype", detail, tensor=name)
        try:
            return self._adapter.strided(value)
        except TypeError as error:
            raise failure("dtype", f"{name}: the kernel returned {error}", tensor=name) from None

    def _check_shape(self, name: str, shape: Sequence[int], *, is_packed: bool = False) -> None:
        tensor = self.call.outputs[name]
        wanted = tensor.storage_shape if is_packed else element_shape(tensor)
        if name in self.call.op.open_outputs:
            wanted = self.call.op.outputs[name].with_open_sizes(wanted, shape)
        if tuple(shape) != wanted:
            shapes = f"{list(shape)}, but must have {list(wanted)}"
            if is_packed:
                shapes += f", which is {tensor.dtype}{list(tensor.shape)} packed"
            raise failure("shape", f"{name} has shape {shapes}", tensor=name)

    def _checked_copy(self, name: str, value: Any) -> Placed:
        tensor = self.call.outputs[name]
        if place := self._wrong_place(value):
            detail = f"{name} is on the device {place}, but must be on {self.device.name}"
            raise failure("dtype", detail, tensor=name)
        dtype = self._adapter.dtype_of(value)
        is_packed = tensor.dtype in PACKED and dtype != tensor.dtype
        self._check_shape(name, value.shape, is_packed=is_packed)
        if not getattr(value.dtype, "isnative", True):
            dtype = str(value.dtype)
        if dtype not in (PACKED_FORMS if is_packed else [tensor.dtype]):
            detail = f"{name} has dtype {dtype}, but must have {tensor.dtype}"
            detail += ", packed in uint8" if is_packed else ""
            raise failure("dtype", detail, tensor=name, kind=dtype)
        return self._adapter.kept(value)

    def _warn_of_aliases(self, named: dict[str, Any]) -> None:
        # By the allocation that each lies in, so that hundreds of tensors need few comparisons.
        inputs, results = defaultdict(list), defaultdict(list)
        for name, argument in self._given.items():
            inputs[self._allocation_of(argument)].append(name)
        for old in Frame._earlier.get(self.kernel, ()):
            results[self._allocation_of(old)].append(old)
        kept: list[Any] = []
        for name, value in named.items():
            allocation = self._allocation_of(value)
            sources = (n for n in inputs[allocation] if n != self.call.aliases.get(name))
            if source := next((n for n in sources if self._shares(value, self._given[n])), ""):
                if not (self.kernel.may_return_views or source in self.kernel.clobbered):
                    self.warnings.append(f"the returned {name} aliases the input {source}")
                continue
            is_given = name in self.call.aliases or self._by_keyword
            others = () if is_given else results[allocation]
            if any(self._shares(value, old) for old in others):
                self.warnings.append(f"the returned {name} aliases an earlier result")
            if self.call.outputs[name].size <= _MOST_KEPT_ELEMENTS and self._may_keep_results():
                kept.append(value)
                if not self.kernel.may_return_views:
                    results[allocation].append(value)
        Frame._earlier = WeakKeyDictionary({self.kernel: kept})

    def _running(self) -> AbstractContextManager[None]:
        """Surrounds the call of a kernel that may queue its work on a device."""
        late = []
        if self.placement.late:
            # Never an integer input, as a kernel that ran early would use the poison as an index.
            indices = [b for b in self.inputs.values() if b.spec.dtype in INTEGERS]
            late = [buffer.memory for buffer in self._buffers if buffer not in indices]
        return self.device.running(late, self.timer, self.placement.dirty_scratch, self._graph)

    # What a calling convention overrides.

    @staticmethod
    def switches_for_testing() -> dict[Switch, Any]:
        """What must be set for any kernel that uses the library to be tested as it is."""
        return {}

    def _allocator(self, tensor: TensorSpec) -> Allocate | None:
        """What takes the place of the device's own."""
        return None

    def _open(self, device: str) -> Device:
        return open_device(device)

    def _prepare(self, second_poison: bool) -> None:
        call = self.call
        # Fresh views each time, since a kernel may reshape its arguments in place.
        views = {buffer: self._argument(buffer) for buffer in self._buffers}
        self._given = {name: views[buffer] for name, buffer in self.inputs.items()}
        self._arguments = call.op.arguments(self._given)
        outputs = {name: views[buffer] for name, buffer in self.outputs.items()}
        out = tuple(call.op.grouped(call.op.stated.outputs, outputs))
        offered = {**self.params, "spec": call.spec_for_kernels, "out": out}
        self._keywords = {name: offered[name] for name in self.kernel.keywords}
        self._keywords |= {name: views[buffer] for name, buffer in self._by_keyword.items()}
        self._keywords |= self.config

    def _buffered_outputs(self) -> dict[str, Buffer]:
        return self.outputs

    def _argument(self, buffer: Buffer) -> Any:
        return buffer.view[...]

    def _invoke(self) -> Any:
        return self.kernel.function(*self._arguments, **self._keywords)

    def _poison(self, made: dict[str, Any], earlier: Iterable[Any]) -> None:
        """Fill the outputs that a captured call has allocated, before it is replayed."""

    def _may_keep_results(self) -> bool:
        return True

    def why_not_capturable(self) -> str:
        """Why a capture must not even be tried, or ""."""
        return ""

    def _wrong_place(self, array: Any) -> str:
        """The device that a returned array is on, if that is not the call's."""
        return ""

    def _allocation_of(self, array: Any) -> int:
        """The same number for any two arrays that may share memory."""
        while getattr(array, "base", None) is not None:
            array = array.base
        return id(array)

    def _shares(self, first: Any, second: Any) -> bool:
        """For two arrays of one allocation."""
        return bool(np.may_share_memory(first, second))
