"""Calling a compiled kernel through the C ABI."""

import ctypes as c
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opcase.call import abi
from opcase.call.buffer import Buffer
from opcase.call.frame import Frame
from opcase.call.isolation import Isolation
from opcase.errors import BadParam, NotSupported
from opcase.findings import failure
from opcase.machine import machine_memory, usable_cores
from opcase.ops.dtypes import DTYPES
from opcase.ops.spec import TensorSpec, dense_strides, element_shape, packing_problem

_REFUSALS = {abi.BAD_PARAM: BadParam, abi.NOT_SUPPORTED: NotSupported}


class CFrame(Frame):
    """Gives a kernel an OpcaseCall, with a guarded workspace if it asks for one."""

    _workspace: Buffer | None = None

    def _invoke(self) -> None:
        self._raise_for(self._query_status)
        # The outputs that the kernel has asked for, and what was wrong with a request.
        self._allocated: dict[str, Buffer] = {}
        self._misuse: Exception | None = None
        with self.device.running(self._late_memories()) as self._call.stream:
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
        return buffer.memory.address + buffer.first_element if buffer.spec.size else None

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
        if self._workspace:
            self._workspace.check_surroundings("workspace")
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
        )
        if self._open_outputs():
            self._call.allocate = abi.Allocate(self._allocate)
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

    def _tensors(self, names: Iterable[str], buffers: Mapping[str, Buffer]) -> Any:
        specs = self.call.spec_for_kernels
        tensors = [(spec := specs[n]) and self._tensor(spec, buffers.get(n)) for n in names]
        return _array(c.POINTER(abi.Tensor), tensors)

    def _tensor(self, spec: TensorSpec, buffer: Buffer | None) -> Any:
        spec = buffer.tensor if buffer else spec
        shape = element_shape(spec)
        tensor = abi.Tensor(
            data=buffer.memory.address + buffer.first_element if buffer and spec.size else None,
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


def _layouts(tensors: Sequence[TensorSpec | None]) -> Any:
    return _array(c.c_char_p, [each and each.layout.encode() for each in tensors])


def _array(element: Any, items: Sequence[Any]) -> Any:
    return (element * max(len(items), 1))(*items)


def _threads() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(stated), 1) if stated.isdecimal() else usable_cores()
