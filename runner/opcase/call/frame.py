"""The buffers of one call, and the NumPy calling convention that the others refine."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opcase.call.buffer import Buffer, Placement
from opcase.call.memory import Memory
from opcase.errors import Failure, Refusal
from opcase.ops.dtypes import INTEGERS, Array, name_of, widened
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors, name_outputs
from opcase.ops.spec import Spec, as_stored, block_of, overlaps, unblocked

_RUNNER = str(Path(__file__).parent.parent) + "/"
_MOST_KEPT_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    spec: Spec
    params: Mapping[str, Any]
    aliases: Mapping[str, str]
    twins: Mapping[str, str]
    device: str = "cpu"
    check_memory: bool = True


@dataclass
class Outcome:
    outputs: dict[str, Array] = field(default_factory=dict)
    refusal: Refusal | None = None
    warnings: list[str] = field(default_factory=list)


def user_traceback(error: BaseException) -> str:
    """An exception with the user's frames alone."""
    report = traceback.TracebackException.from_exception(error)
    frames = [f for f in report.stack if not f.filename.startswith((_RUNNER, "<frozen"))]
    lines = [*report.format_exception_only(), *traceback.format_list(frames[-12:])]
    return "".join(lines).rstrip()


class Frame:
    # What the last call in this process returned. Holding it keeps its memory from being reused.
    _earlier: tuple[Kernel | None, list[Any]] = (None, [])

    def __init__(self, call: Call, placement: Placement) -> None:
        self.call, self.placement = call, placement
        op, spec = call.kernel.op, call.spec
        self.inputs = {
            name: Buffer(name, tensor, placement, self._allocate)
            for name in op.inputs
            if (tensor := spec[name])
        }
        for name, source in call.twins.items():
            self.inputs[name] = self.inputs[source]
        self.outputs = {
            name: self.inputs.get(call.aliases.get(name, ""))
            or Buffer(name, tensor, placement, self._allocate)
            for name in op.outputs
            if (tensor := spec[name]) and (call.kernel.takes_out or name in call.aliases)
        }
        self._written = list(self.outputs.values())
        self._buffers = list(dict.fromkeys([*self._written, *self.inputs.values()]))

    def load(self, inputs: Tensors, *, second_poison: bool = False) -> None:
        for name, buffer in self.inputs.items():
            buffer.load(inputs[name], second_poison)
        for buffer in self._written:
            if self.inputs.get(buffer.name) is not buffer:
                buffer.load(None, second_poison)
        self._prepare(second_poison)

    def restore_in_place(self) -> None:
        for name in self.call.aliases.keys() & self.outputs.keys():
            self.outputs[name].restore()

    def run(self) -> Outcome:
        """Call the kernel on what was loaded. Raises Failure for an exception or a stray write."""
        try:
            returned = self.launch()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Outcome(refusal=self._refusal(error))
        return self.collect(returned)

    def launch(self) -> Any:
        """The call alone, finished on the device when this returns."""
        return self.call.kernel.function(*self._arguments, **self._keywords)

    def collect(self, returned: Any) -> Outcome:
        call, outcome = self.call, Outcome()
        stored = {} if call.kernel.takes_out else self._returned(returned, outcome.warnings)
        for name, buffer in self.outputs.items():
            if name not in stored:
                stored[name] = buffer.take()
        for buffer in self._buffers if call.check_memory else ():
            if buffer in self._written:
                buffer.check_surroundings("output")
            else:
                buffer.check_untouched("input")
        for name in call.kernel.op.outputs:
            if tensor := call.spec[name]:
                if (
                    block_of(tensor)
                    and widened(unblocked(tensor, stored[name], padding=True)).any()
                ):
                    raise Failure(
                        "values", f"{name}: the padded channels of {tensor.layout} must be zero"
                    )
                outcome.outputs[name] = as_stored(tensor, unblocked(tensor, stored[name]))
                if overlaps(tensor):
                    outcome.warnings.append(
                        f"the strides of {name} may overlap; the last element wins"
                    )
        return outcome

    def _refusal(self, error: BaseException) -> Refusal:
        if isinstance(error, Failure):
            raise error
        declared = (
            kind for raised, kind in self.call.kernel.refusals.items() if isinstance(error, raised)
        )
        kind = next(declared, None)
        refusal = error if isinstance(error, Refusal) else kind(str(error)) if kind else None
        if refusal is None:
            raise Failure("exception", f"the kernel raised {user_traceback(error)}") from None
        for buffer in self._buffers:
            is_output = buffer in self._written
            try:
                if is_output or self.call.check_memory:
                    buffer.check_untouched("output" if is_output else "input")
            except Failure as damage:
                raise Failure(
                    "memory",
                    f"the kernel refused with {refusal.status} ({refusal}), which must leave the "
                    f"outputs untouched, but {damage}",
                    **damage.extras,
                ) from None
        return refusal

    def _returned(self, returned: Any, warnings: list[str]) -> dict[str, Array]:
        call = self.call
        if returned is None:
            raise Failure("shape", "the kernel returned None; return the outputs, or take `out`")
        try:
            named = name_outputs(call.kernel.op, call.spec, returned)
        except ValueError as error:
            raise Failure("shape", f"the kernel {error}") from None
        earlier = Frame._earlier[1] if Frame._earlier[0] is call.kernel else []
        copies, kept = {}, list[Any]()
        for name, value in named.items():
            copies[name] = self._checked(name, value)
            for source, argument in zip(call.kernel.op.inputs, self._arguments, strict=True):
                in_place = call.aliases.get(name) == source
                if argument is not None and not in_place and self._shares(value, argument):
                    warnings.append(f"the returned {name} aliases the input {source}")
                    break
            else:
                if name not in call.aliases and any(
                    self._shares(value, old) for old in earlier + kept
                ):
                    warnings.append(f"the returned {name} aliases an earlier result")
                kept += [value] if copies[name].size <= _MOST_KEPT_ELEMENTS else []
        Frame._earlier = (call.kernel, kept)
        if not call.check_memory:
            warnings.clear()
        return copies

    def _checked(self, name: str, value: Any) -> Array:
        array, tensor = self._copy_to_host(value), self.call.spec[name]
        if array is None or tensor is None:
            kind = f"{self.call.kernel.framework} array"
            raise Failure(
                "dtype", f"{name}: the kernel returned {type(value).__name__}, not a {kind}"
            )
        if array.shape != tensor.storage_shape:
            wanted = list(tensor.storage_shape)
            raise Failure("shape", f"{name} has shape {list(array.shape)}, but must have {wanted}")
        if name_of(array.dtype) != tensor.dtype or not array.dtype.isnative:
            raise Failure("dtype", f"{name} has dtype {array.dtype}, but must have {tensor.dtype}")
        return array

    def _late_memories(self) -> list[Memory]:
        """Never an integer input, as a kernel that ran early would use the poison as an index."""
        if not self.placement.late:
            return []
        indices = [b for b in self.inputs.values() if b.spec.dtype in INTEGERS]
        return [buffer.memory for buffer in self._buffers if buffer not in indices]

    # What a calling convention overrides.

    def _allocate(self, size: int) -> Memory:
        return Memory(size)

    def _prepare(self, second_poison: bool) -> None:
        call, op = self.call, self.call.kernel.op
        # Fresh views each time, since a kernel may reshape its arguments in place.
        views = {buffer: self._argument(buffer) for buffer in self._buffers}
        self._arguments = [views[self.inputs[n]] if n in self.inputs else None for n in op.inputs]
        out = tuple(views[self.outputs[n]] if n in self.outputs else None for n in op.outputs)
        offered = {**call.params, "spec": dict(call.spec), "out": out}
        self._keywords = {name: offered[name] for name in call.kernel.keywords}

    def _argument(self, buffer: Buffer) -> Any:
        return buffer.view[...]

    def _copy_to_host(self, value: Any) -> Array | None:
        return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else None

    def _shares(self, first: Any, second: Any) -> bool:
        return bool(np.may_share_memory(first, second))
