"""Memory and streams on a device, through PyTorch. The CPU takes the same path as a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from opcase.call.memory import Memory
from opcase.errors import CaseError, Failure, UsageError
from opcase.options import byte_size

# A millisecond or two, in which a kernel on another stream has time to start.
_DELAY_CYCLES = 3_000_000


class DeviceMemory(Memory):
    def __init__(self, size: int, device: str) -> None:
        self.image = np.empty(size, np.uint8)
        try:
            self.tensor = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.cuda.OutOfMemoryError:
            raise CaseError(
                f"{device} has no room for a buffer of {byte_size(size)}; with -j, workers share it"
            ) from None
        self.address = self.tensor.data_ptr()

    def upload(self) -> None:
        self.tensor.copy_(torch.from_numpy(self.image))

    def download(self) -> None:
        torch.from_numpy(self.image).copy_(self.tensor)


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).cpu()
        _side_stream(device)
    except Exception as error:
        raise UsageError(f"--device {device} is not available: {_headline(error)}") from None


@contextmanager
def on_side_stream(device: str, late: Iterable[Memory] = ()) -> Iterator[int]:
    """Runs its body on a stream that is not the default, and yields that stream's handle.

    The `late` memories hold NaN until the stream, after a delay, puts their contents back.
    """
    module, stream = torch.get_device_module(device), _side_stream(device)
    held = [(m.tensor, m.tensor.clone()) for m in late if isinstance(m, DeviceMemory)]
    for tensor, _ in held:
        tensor.fill_(0xFF)
    module.synchronize(device)
    try:
        with module.stream(stream):
            if held:
                module._sleep(_DELAY_CYCLES)
            for tensor, contents in held:
                tensor.copy_(contents)
            yield getattr(stream, "cuda_stream", 0)
    finally:
        # After a refusal too, or what the kernel had already queued would go unseen.
        _wait_for(device)


def _wait_for(device: str) -> None:
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        raise Failure(
            "crash",
            f"the kernel crashed on the device: {_headline(error)}\n"
            "  to see where, put compute-sanitizer before the rerun command and add --in-process",
            tainted=True,
        ) from None


@cache
def _side_stream(device: str) -> Any:
    module = torch.get_device_module(device)
    return module.Stream() if device == "cpu" else module.Stream(device)


def _headline(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
