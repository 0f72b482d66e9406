"""What the runner asks of a device, and the simplest one: the machine itself."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from opcase.call.memory import ALIGNMENT, Memory
from opcase.native import abi
from opcase.options import HOST, split_device

if TYPE_CHECKING:
    from opcase.call.devices.timer import Timer


class Device:
    """The host, whose memory needs no copies and whose calls are over when they return."""

    # As a C kernel is told them.
    dlpack_type = abi.CPU
    stream_pointer = 0
    # The bytes that every tensor must start on a multiple of; 0 if any address will do.
    alignment = 0
    # Whether data can be made to arrive late on the stream of a call.
    can_delay = False

    def __init__(self, name: str = HOST) -> None:
        self.name = name
        self.kind, self.index = split_device(name)

    @property
    def is_host(self) -> bool:
        return self.kind == HOST

    def allocate(self, size: int, alignment: int = ALIGNMENT) -> Memory:
        return Memory(size, alignment)

    def timer(self) -> "Timer | None":
        """None if only the host's clock can time a call."""
        return None

    def running(
        self, late: Iterable[Memory] = (), timer: "Timer | None" = None
    ) -> AbstractContextManager[None]:
        """Surrounds a call, and then waits for the device.

        The `late` memories hold NaN until the stream, after a delay, puts their contents back.
        """
        return nullcontext()
