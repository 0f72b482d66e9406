"""Memory and streams on a device, through PyTorch. The CPU takes the same path as a GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from opcase.call.device import Device
from opcase.call.memory import Memory
from opcase.errors import CaseError, UsageError
from opcase.findings import failure
from opcase.options import byte_size

# A millisecond or two, in which a kernel on another stream has time to start.
_DELAY_CYCLES = 3_000_000


class TorchMemory(Memory):
    """A tensor of bytes on a device, and its image on the host."""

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


class TorchDevice(Device):
    """One of PyTorch's devices. Calls run on a stream that is not the default one."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        torch.zeros(1, device=name).cpu()
        self._module = torch.get_device_module(name)
        self._stream = self._module.Stream() if self.is_host else self._module.Stream(name)

    def allocate(self, size: int) -> Memory:
        return TorchMemory(size, self.name)

    @contextmanager
    def running(self, late: Iterable[Memory] = ()) -> Iterator[int]:
        held = [(m.tensor, m.tensor.clone()) for m in late if isinstance(m, TorchMemory)]
        for tensor, _ in held:
            tensor.fill_(0xFF)
        self._module.synchronize(self.name)
        try:
            with self._module.stream(self._stream):
                if held:
                    self._module._sleep(_DELAY_CYCLES)
                for tensor, contents in held:
                    tensor.copy_(contents)
                yield getattr(self._stream, "cuda_stream", 0)
        finally:
            # After a refusal too, or what the kernel had already queued would go unseen.
            self._wait()

    def _wait(self) -> None:
        try:
            self._module.synchronize(self.name)
        except RuntimeError as error:
            raise failure(
                "crash",
                f"the kernel crashed on the device: {_headline(error)}\n  to see where, "
                "put compute-sanitizer before the rerun command and add --in-process",
                spoils_process=True,
            ) from None


@cache
def torch_device(name: str) -> TorchDevice:
    try:
        return TorchDevice(name)
    except Exception as error:
        raise UsageError(f"--device {name} is not available: {_headline(error)}") from None


def _headline(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
