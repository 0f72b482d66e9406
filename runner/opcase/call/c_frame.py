"""Calling a compiled kernel through the C ABI."""

import ctypes as c
import os
from collections.abc import Sequence
from typing import Any

from opcase.call import abi
from opcase.call.buffer import Buffer
from opcase.call.frame import Frame
from opcase.call.isolation import Isolation
from opcase.errors import BadParam, NotSupported
from opcase.findings import failure
from opcase.machine import machine_memory, usable_cores
from opcase.ops.dtypes import DTYPES
from opcase.ops.spec import TensorSpec, dense_strides

_REFUSALS = {abi.BAD_PARAM: BadParam, abi.NOT_SUPPORTED: NotSupported}


class CFrame(Frame):
    """Gives a kernel an OpcaseCall, with a guarded workspace if it asks for one."""

    _workspace: Buffer | None = None

    def _invoke(self) -> None:
        self._raise_for(self._query_status)
        with self.device.running(self._late_memories()) as self._call.stream:
            status = self.kernel.function(self._call)
        self._raise_for(status)

    def _check_memory(self, made: dict[str, Any]) -> None:
        if self._workspace:
            self._workspace.check_surroundings("workspace")
        super()._check_memory(made)

    def _raise_for(self, status: int) -> None:
        if status == abi.OK:
            return
        message = self._call.message.decode(errors="replace")
        if status in _REFUSALS:
            raise _REFUSALS[status](message)
        raise failure("exception", f"the kernel returned the status {status}: {message}")

    def _prepare(self, second_poison: bool) -> None:
        inputs = list(map(self.inputs.get, self.call.op.inputs))
        outputs = list(map(self.outputs.get, self.call.op.outputs))
        params = [self._param(name, value) for name, value in self.call.params.items()]
        self._call = abi.Call(
            size=c.sizeof(abi.Call),
            input_count=len(inputs),
            output_count=len(outputs),
            param_count=len(params),
            threads=_threads(),
            inputs=self._tensors(inputs),
            outputs=self._tensors(outputs),
            input_layouts=_layouts(inputs),
            output_layouts=_layouts(outputs),
            params=_array(abi.Param, params),
        )
        self._reserve_workspace(second_poison)

    def _reserve_workspace(self, second_poison: bool) -> None:
        function, size = self.kernel.function, c.c_size_t(0)
        assert isinstance(function, abi.EntryPoints)
        self._query_status, self._workspace = abi.OK, None
        if query := function.entry.query_workspace:
            with Isolation(self.kernel, self._checks_float_state):
                self._query_status = query(c.byref(self._call), c.byref(size))
        if self._query_status != abi.OK or not size.value:
            return
        if size.value > machine_memory():
            raise failure("memory", f"the kernel asks for a workspace of {size.value} bytes")
        # Allocators align a workspace whatever its size, so a kernel may count on that.
        placement = self.placement._replace(misaligned=frozenset(), alignment=64)
        spec = TensorSpec((size.value,), "uint8")
        self._workspace = Buffer("", spec, placement, self.device)
        self._workspace.load(None, second_poison, like="float32")
        self._call.workspace = self._workspace.memory.address + self._workspace.start
        self._call.workspace_size = size.value

    def _tensors(self, buffers: Sequence[Buffer | None]) -> Any:
        return _array(c.POINTER(abi.Tensor), [each and self._argument(each) for each in buffers])

    def _argument(self, buffer: Buffer) -> Any:
        spec, shape = buffer.spec, buffer.spec.storage_shape
        tensor = abi.Tensor(
            data=buffer.memory.address + buffer.first_element if spec.size else None,
            device_type=self.device.dlpack_type,
            device_id=self.device.index,
            ndim=len(shape),
            code=DTYPES[spec.dtype].dlpack_code,
            bits=DTYPES[spec.dtype].bits,
            lanes=1,
            shape=_array(c.c_int64, shape),
            strides=_array(c.c_int64, spec.strides or dense_strides(shape)),
        )
        return c.pointer(tensor)

    def _param(self, name: str, value: Any) -> abi.Param:
        if value is None:
            value = ()
        items = value if isinstance(value, tuple) else (value,)
        param, kind = abi.Param(name.encode(), len(items)), self.call.op.params[name].kind
        if kind is str:
            param.strings = _array(c.c_char_p, [item.encode() for item in items])
        elif kind is float:
            param.floats = _array(c.c_double, items)
        else:
            param.ints = _array(c.c_int64, items)
        return param


def _layouts(buffers: Sequence[Buffer | None]) -> Any:
    return _array(c.c_char_p, [each and each.spec.layout.encode() for each in buffers])


def _array(element: Any, items: Sequence[Any]) -> Any:
    return (element * max(len(items), 1))(*items)


def _threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(stated), 1) if stated.isdecimal() else usable_cores()
