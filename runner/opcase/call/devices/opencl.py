"""OpenCL's devices, through pyopencl."""

import threading
from typing import Any

import pyopencl as cl

from opcase.arrays.dtypes import Array
from opcase.errors import UsageError
from opcase.native import abi


class OpenCL:
    """A handle is a pyopencl.Buffer, and the stream a CommandQueue of `context`."""

    dlpack_type = abi.OPENCL
    has_handles = True

    def __init__(self, index: int) -> None:
        devices = [device for platform in cl.get_platforms() for device in _devices(platform)]
        if index >= len(devices):
            names = ", ".join(f"opencl:{at} ({each.name})" for at, each in enumerate(devices))
            raise UsageError(f"OpenCL has {names or 'no device'}")
        self.context = cl.Context([devices[index]])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.stream = cl.CommandQueue(self.context, properties=profiling)
        self.cache_size = devices[index].global_mem_cache_size

    def allocate(self, size: int) -> Any:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)

    def free(self, handle: Any) -> None:
        handle.release()

    def copy_in(self, handle: Any, data: Array) -> None:
        # A blocking write may return before the device has the bytes.
        cl.enqueue_copy(self.stream, handle, data).wait()

    def copy_out(self, handle: Any, data: Array) -> None:
        cl.enqueue_copy(self.stream, data, handle)

    def synchronize(self) -> None:
        self.stream.finish()

    def queue_copy(self, to: Any, source: Any, size: int) -> None:
        cl.enqueue_copy(self.stream, to, source, byte_count=size)

    def queue_delay(self, seconds: float) -> None:
        gate = cl.UserEvent(self.context)
        cl.enqueue_barrier(self.stream, wait_for=[gate])
        self.stream.flush()
        threading.Timer(seconds, gate.set_status, [cl.command_execution_status.COMPLETE]).start()

    def start_timer(self) -> None:
        self._start = cl.enqueue_marker(self.stream)

    def stop_timer(self) -> float:
        stop = cl.enqueue_marker(self.stream)
        stop.wait()
        return float(stop.profile.end - self._start.profile.end) / 1e9

    def as_pointer(self, thing: Any) -> int:
        return int(thing.int_ptr)


def _devices(platform: Any) -> list[Any]:
    """A platform whose hardware is absent may raise, and must not hide the others."""
    try:
        return list(platform.get_devices())
    except cl.Error:
        return []
