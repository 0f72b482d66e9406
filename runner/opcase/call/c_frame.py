"""Calling a compiled kernel through the C ABI."""

import ctypes as c
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opcase.call import abi
from opcase.call.buffer import Buffer
from opcase.call.frame import Frame, Outcome
from opcase.call.memory import Memory
from opcase.errors import BadParam, Failure, NotSupported
from opcase.ops.spec import TensorSpec, dense_strides
from opcase.options import machine_memory, usable_cores


class CFrame(Frame):
    _workspace: Buffer | None = None

    def launch(self) -> None:
        self._raise_for(self._query_status)
        with self._stream() as self._call.stream:
            status = self.call.kernel.function(self._call)
        self._raise_for(status)

    def collect(self, returned: Any) -> Outcome:
        if self._workspace and self.call.check_memory:
            self._workspace.check_surroundings("workspace")
        return super().collect(returned)

    def _raise_for(self, status: int) -> None:
        if status == abi.OK:
            return
        message = self._call.message.decode(errors="replace")
        if status in (abi.BAD_PARAM, abi.NOT_SUPPORTED):
            raise BadParam(message) if status == abi.BAD_PARAM else NotSupported(message)
        raise Failure("exception", f"the kernel returned the status {status}: {message}")

    def _stream(self) -> AbstractContextManager[int]:
        if self.call.device == "cpu":
            return nullcontext(0)
        from opcase.call.device import on_side_stream

        return on_side_stream(self.call.device, self._late_memories())

    def _allocate(self, size: int) -> Memory:
        if self.call.device == "cpu":
            return Memory(size)
        from opcase.call.device import DeviceMemory

        return DeviceMemory(size, self.call.device)

    def _prepare(self, second_poison: bool) -> None:
        op = self.call.kernel.op
        inputs = [self.inputs.get(name) for name in op.inputs]
        outputs = [self.outputs.get(name) for name in op.outputs]
        params = [self._param(name, value) for name, value in self.call.params.items()]
        self._call = abi.Call(
            c.sizeof(abi.Call),
            len(inputs),
            len(outputs),
            len(params),
            _threads(),
            *(
                _array(c.POINTER(abi.Tensor), [b and self._argument(b) for b in side])
                for side in (inputs, outputs)
            ),
            *(
                _array(c.c_char_p, [b and b.spec.layout.encode() for b in side])
                for side in (inputs, outputs)
            ),
            _array(abi.Param, params),
        )
        self._reserve_workspace(second_poison)

    def _reserve_workspace(self, second_poison: bool) -> None:
        function, size = self.call.kernel.function, c.c_size_t(0)
        assert isinstance(function, abi.EntryPoints)
        query = function.entry.query_workspace
        self._query_status = query(c.byref(self._call), c.byref(size)) if query else abi.OK
        self._workspace = None
        if self._query_status == abi.OK and size.value:
            if size.value > machine_memory():
                raise Failure("memory", f"the kernel asks for a workspace of {size.value} bytes")
            # Allocators align a workspace whatever its size, so a kernel may count on that.
            placement = self.placement._replace(misaligned=False, alignment=64)
            spec = TensorSpec((size.value,), "uint8")
            self._workspace = Buffer("", spec, placement, self._allocate)
            self._workspace.load(None, second_poison, like="float32")
            self._call.workspace = self._workspace.memory.address + self._workspace.start
            self._call.workspace_size = size.value

    def _argument(self, buffer: Buffer) -> Any:
        spec, shape = buffer.spec, buffer.spec.storage_shape
        kind, _, index = self.call.device.partition(":")
        tensor = abi.Tensor(
            buffer.memory.address + buffer.start if spec.size else None,
            abi.DEVICE_TYPES[kind],
            int(index or 0),
            len(shape),
            abi.TYPE_CODES.get(spec.dtype) or abi.TYPE_CODES[spec.dtype.rstrip("0123456789")],
            8 * buffer.view.itemsize,
            1,
            _array(c.c_int64, shape),
            _array(c.c_int64, spec.strides or dense_strides(shape)),
        )
        return c.pointer(tensor)

    def _param(self, name: str, value: Any) -> abi.Param:
        items = value if isinstance(value, tuple) else () if value is None else (value,)
        param, kind = abi.Param(name.encode(), len(items)), self.call.kernel.op.params[name].kind
        if kind is str:
            param.strings = _array(c.c_char_p, [item.encode() for item in items])
        elif kind is float:
            param.floats = _array(c.c_double, items)
        else:
            param.ints = _array(c.c_int64, items)
        return param


def _array(element: Any, items: Sequence[Any]) -> Any:
    return (element * max(len(items), 1))(*items)


def _threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(stated), 1) if stated.isdecimal() else usable_cores()
