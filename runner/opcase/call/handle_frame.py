"""Calling a Python function that launches a kernel on a device's own memory."""

import ctypes
import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

from opcase.arrays.dtypes import DTYPES, Array
from opcase.arrays.neutral import to_host
from opcase.arrays.spec import Shape, dense_strides
from opcase.call.buffer import Buffer
from opcase.call.devices.accelerator import Accelerator
from opcase.call.devices.driver import Driver
from opcase.call.frame import Frame
from opcase.errors import user_traceback
from opcase.findings import failure
from opcase.ops.hook import Hook


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A tensor in a device's memory, as a kernel that declares `device` gets it."""

    # What the device's `allocate` returned.
    handle: Any
    # In bytes, from the allocation's start to the element whose indices are all 0.
    offset: int
    shape: Shape
    # In elements.
    strides: Shape
    # A name such as "float32". A packed tensor is given as its bytes.
    dtype: str
    _buffer: Buffer = field(repr=False)
    _driver: Driver = field(repr=False)

    @property
    def device(self) -> Any:
        """The instance of the class that `opcase.device` was given, with its `stream`."""
        return self._driver.declared

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].bytes_for(1)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def address(self) -> int:
        """Of that element, on a device whose handles are addresses."""
        start = self.handle.value if isinstance(self.handle, ctypes.c_void_p) else self.handle
        return int(start or 0) + self.offset

    def to_host(self) -> Array:
        """Waits for the device, and copies the values, as for a check of indices."""
        self._driver.wait_for_kernel("synchronize")
        return to_host(self._buffer.take())

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """NumPy would otherwise wrap it as one object, and fail somewhere later."""
        raise TypeError("a DeviceTensor is in the device's memory; to_host() gives a NumPy copy")


class HandleFrame(Frame):
    """Gives a kernel a DeviceTensor for each buffer, and one for the workspace that it declares."""

    def _prepare(self, second_poison: bool) -> None:
        super()._prepare(second_poison)
        if self.kernel.workspace is not None:
            workspace = self._reserve_workspace(self._workspace_size(), second_poison)
            self._keywords["workspace"] = self._argument(workspace)

    def _workspace_size(self) -> int:
        assert self.kernel.workspace is not None
        try:
            size = Hook(self.kernel.workspace)(self.call.scope | {"spec": self.call.spec})
        except Exception as error:
            if self.call.fault:  # a call that is to be refused may have no sizes
                return 0
            detail = f"the kernel's `workspace` raised {user_traceback(error)}"
            raise failure("exception", detail, kind=type(error).__name__) from None
        if self.call.fault:
            return max(int(size), 0)
        if not hasattr(size, "__index__") or size < 0:
            raise failure("memory", f"the kernel asks for a workspace of {size!r} bytes")
        return int(size)

    def _argument(self, buffer: Buffer) -> Any:
        assert isinstance(self.device, Accelerator)
        spec, memory = buffer.spec, buffer.memory
        return DeviceTensor(
            memory.handle,
            memory.offset + buffer.first_element,
            spec.storage_shape,
            spec.strides or dense_strides(spec.storage_shape),
            spec.dtype,
            buffer,
            self.device.driver,
        )

    def _invoke(self) -> Any:
        with self._running():
            return super()._invoke()

    def _shares(self, first: Any, second: Any) -> bool:
        return not isinstance(second, DeviceTensor) and super()._shares(first, second)
