"""Where a kernel's buffers live. A new kind of device is a subclass, chosen in `open_device`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

from opcase.call.memory import Memory
from opcase.errors import missing_extra
from opcase.options import HOST

# DLPack's numbers, which C kernels are given.
_DLPACK_TYPES = {HOST: 1, "cuda": 2}


class Device:
    """The host, whose memory needs no copies and whose calls are over when they return."""

    def __init__(self, name: str = HOST) -> None:
        self.name = name
        self.kind, _, index = name.partition(":")
        self.index = int(index) if index.isdecimal() else 0

    @property
    def is_host(self) -> bool:
        return self.kind == HOST

    @property
    def has_streams(self) -> bool:
        """Whether data can be made to arrive late on the stream of a call."""
        return self.kind == "cuda"

    @property
    def dlpack_type(self) -> int:
        return _DLPACK_TYPES[self.kind]

    def allocate(self, size: int) -> Memory:
        return Memory(size)

    def running(self, late: Iterable[Memory] = ()) -> AbstractContextManager[int]:
        """Surrounds a call: yields the stream's handle, and then waits for the device.

        The `late` memories hold NaN until the stream, after a delay, puts their contents back.
        """
        return nullcontext(0)


@cache
def open_device(name: str) -> Device:
    """Raises UsageError if the device cannot be used."""
    if name == HOST:
        return Device()
    try:
        from opcase.call.torch_device import torch_device
    except ModuleNotFoundError as error:
        raise missing_extra(f"--device {name}", error) from None
    return torch_device(name)
