"""Calling a compiled kernel through the C ABI."""

import ctypes as c
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opcase.arrays.dtypes import DTYPES
from opcase.arrays.spec import TensorSpec, dense_strides, element_shape, packing_problem
from opcase.call.buffer import Buffer
from opcase.call.frame import Frame
from opcase.call.isolation import Isolation
from opcase.errors import BadParam, NotSupported
from opcase.findings import failure
from opcase.machine import machine_memory, usable_cores
from opcase.native import abi

_REFUSALS = {abi.BAD_PARAM: BadParam, abi.NOT_SUPPORTED: NotSupported}


class CFrame(Frame):
    """Gives a kernel an OpcaseCall, with a guarded workspace if it asks for one."""

    def _invoke(self) -> None:
        self._raise_for(self._query_status)
        # The outputs that the kernel has asked for, and what was wrong with a request.
        self._allocated: dict[str, Buffer] = {}
        self._misuse: Exception | None = None
        with self._running():
            status = self.kernel.function(self._call)
        if self._misuse:
            raise self._misuse
        self._raise_for(status)

    def _allocate(self, index: int, sizes: Any) -> int | None:
        """Is called from C, through which nothing can be raised."""
        try:
            buffer = self._allocation(index, sizes)
        except Exception as error:
            self._misuse = error
            return None
        self._allocated[buffer.name] = buffer
        self._poisoned.add(buffer.name)
        if not buffer.spec.size:
            return None
        tensor = self._call.outputs[index].contents
        tensor.data, tensor.byte_offset = buffer.memory.place(buffer.first_element)
        data: int | None = tensor.data
        return data

    def _allocation(self, index: int, sizes: Any) -> Buffer:
        name = dict(enumerate(self.call.op.outputs)).get(index, "")
        if name not in self._open_outputs() or name in self._allocated or not sizes:
            detail = "allocate takes a shape, once, for each output that has a size of -1"
            raise failure("shape", f"the kernel asked for its output {index}, but {detail}")
        tensor = self.call.outputs[name]
        tensor = replace(tensor, shape=tuple(sizes[: len(tensor.shape)]), strides=None)
        self._check_shape(name, tensor.shape)
        if min(tensor.shape) < 0 or DTYPES[tensor.dtype].bytes_for(tensor.size) > machine_memory():
            detail = f"the kernel asked for {name} with the shape {list(tensor.shape)}"
            raise failure("shape", detail, tensor=name)
        if problem := packing_problem(tensor):
            raise failure("shape", f"{name} {problem}", tensor=name)
        buffer = self._buffer(name, tensor)
        buffer.load(None, self.has_second_poison)
        buffer.memory.check_upload()
        return buffer

    def _open_outputs(self) -> list[str]:
        return [name for name in self.call.op.open_outputs if name in self.call.outputs]

    def _buffered_outputs(self) -> dict[str, Buffer]:
        for name in self._open_outputs():
            if name not in self._allocated:
                detail = f"the size of {name} depends on the data, and the kernel did not give it"
                raise failure("shape", f"{detail}; see call->allocate", tensor=name)
        return self.outputs | self._allocated

    def _check_memory(self, made: dict[str, Any]) -> None:
        for buffer in self._allocated.values():
            buffer.check_surroundings("output")
        super()._check_memory(made)

    def _raise_for(self, status: int) -> None:
        if status == abi.OK:
            return
        message = self._call.message.decode(errors="replace")
        if status in _REFUSALS:
            raise _REFUSALS[status](message)
        raise failure("exception", f"the kernel returned the status {status}: {message}")

    def _prepare(self, second_poison: bool) -> None:
        inputs, outputs, spec = self.call.op.inputs, self.call.op.outputs, self.call.spec
        params = [self._param(name, value) for name, value in self.params.items()]
        self._call = abi.Call(
            size=c.sizeof(abi.Call),
            input_count=len(inputs),
            output_count=len(outputs),
            param_count=len(params),
            threads=_threads(),
            inputs=self._tensors(inputs, self.inputs),
            outputs=self._tensors(outputs, self.outputs),
            input_layouts=_layouts([spec[name] for name in inputs]),
            output_layouts=_layouts([spec[name] for name in outputs]),
            params=_array(abi.Param, params),
            stream=self.device.stream_pointer,
        )
        if self._open_outputs():
            self._call.allocate = abi.Allocate(self._allocate)
        self._query_workspace(second_poison)

    def _query_workspace(self, second_poison: bool) -> None:
        function, size = self.kernel.function, c.c_size_t(0)
        assert isinstance(function, abi.EntryPoints)
        self._query_status = abi.OK
        if query := function.entry.query_workspace:
            with Isolation(self.kernel, self._checks_float_state):
                self._query_status = query(c.byref(self._call), c.byref(size))
        if self._query_status != abi.OK or not size.value:
            return
        workspace = self._reserve_workspace(size.value, second_poison)
        self._call.workspace, self._call.workspace_offset = workspace.memory.place(workspace.start)
        self._call.workspace_size = size.value

    def _tensors(self, names: Iterable[str], buffers: Mapping[str, Buffer]) -> Any:
        specs = self.call.spec_for_kernels
        tensors = [(spec := specs[n]) and self._tensor(spec, buffers.get(n)) for n in names]
        return _array(c.POINTER(abi.Tensor), tensors)

    def _tensor(self, spec: TensorSpec, buffer: Buffer | None) -> Any:
        spec = buffer.tensor if buffer else spec
        shape = element_shape(spec)
        tensor = abi.Tensor(
            device_type=self.device.dlpack_type,
            device_id=self.device.index,
            ndim=len(shape),
            code=DTYPES[spec.dtype].dlpack_code,
            bits=DTYPES[spec.dtype].bits,
            lanes=1,
            shape=_array(c.c_int64, shape),
            strides=_array(c.c_int64, spec.strides or dense_strides(shape)),
        )
        if buffer and spec.size:
            tensor.data, tensor.byte_offset = buffer.memory.place(buffer.first_element)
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


def _layouts(tensors: Sequence[TensorSpec | None]) -> Any:
    return _array(c.c_char_p, [each and each.layout.encode() for each in tensors])


def _array(element: Any, items: Sequence[Any]) -> Any:
    return (element * max(len(items), 1))(*items)


def _threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(stated), 1) if stated.isdecimal() else usable_cores()
