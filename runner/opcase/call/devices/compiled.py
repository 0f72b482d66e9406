"""A device that a C library declares with OPCASE_DEVICE."""

import ctypes as c
from typing import Any

from opcase.arrays.dtypes import Array
from opcase.call.devices import add_device
from opcase.call.devices.driver import check_functions
from opcase.errors import UsageError
from opcase.native import abi

_METHODS = (
    *("allocate", "free", "copy_in", "copy_out", "synchronize", "close"),
    *("start_timer", "stop_timer", "queue_delay", "queue_copy"),
)
# By the address of a table: its device's name. A library shows those of the ones that it links.
_known: dict[int, str] = {}


class StatusError(Exception):
    """One of the library's functions has returned a status other than 0."""


def declare_device_of(library: c.CDLL) -> str:
    """The name of the library's device; empty if it has none."""
    if not hasattr(library, "opcase_device"):
        return ""
    size = c.c_size_t()
    library.opcase_device.restype = c.c_void_p
    address = library.opcase_device(c.byref(size))
    if address and address not in _known:
        # The table only gains fields at its end, and those that the library lacks stay zero.
        table = abi.Device()
        c.memmove(c.byref(table), address, min(size.value, c.sizeof(table)))
        device = CompiledDevice(table)
        name = (table.name or b"").decode(errors="replace")
        check_functions(name, device)
        add_device(name, device.open)
        _known[address] = name
    return _known.get(address, "")


class CompiledDevice:
    """Has the methods of `opcase.device` that the table has. A handle is a number."""

    def __init__(self, table: abi.Device) -> None:
        self._table = table
        self._index: int | None = None
        self.stream: int | None = None
        self.alignment, self.cache_size = table.alignment, table.cache_size
        self.has_handles = bool(table.flags & abi.HANDLES)
        self.dlpack_type = table.dlpack_type
        for method in _METHODS:
            if not getattr(table, method):
                setattr(self, method, None)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._table, function)(*arguments):
            words = self._table.describe(status) if self._table.describe else None
            meaning = f" ({words.decode(errors='replace')})" if words else ""
            raise StatusError(f"{function} returned the status {status}{meaning}")

    def open(self, index: int) -> "CompiledDevice":
        if self._index is None and self._table.open:
            stream = c.c_void_p()
            self._call("open", index, c.byref(stream))
            self.stream = stream.value
        elif index != (self._index or 0):
            raise UsageError("a library has one device in a process, and needs `open` to choose it")
        self._index = index
        return self

    def close(self) -> None:
        if self._index is not None:
            self._index = None
            self._call("close")

    def allocate(self, size: int) -> int:
        memory = c.c_void_p()
        self._call("allocate", c.byref(memory), size)
        return memory.value or 0

    def free(self, handle: int) -> None:
        self._call("free", handle)

    def copy_in(self, handle: int, data: Array) -> None:
        self._call("copy_in", handle, data.ctypes.data, data.size)

    def copy_out(self, handle: int, data: Array) -> None:
        self._call("copy_out", data.ctypes.data, handle, data.size)

    def synchronize(self) -> None:
        self._call("synchronize")

    def start_timer(self) -> None:
        self._call("start_timer")

    def stop_timer(self) -> float:
        seconds = c.c_double()
        self._call("stop_timer", c.byref(seconds))
        return seconds.value

    def queue_delay(self, seconds: float) -> None:
        self._call("queue_delay", seconds)

    def queue_copy(self, to: int, source: int, size: int) -> None:
        self._call("queue_copy", to, source, size)
