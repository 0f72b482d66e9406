"""A buffer's memory as a PyTorch tensor, which is filled and checked on its own device."""

from typing import Any

from opcase.call.devices.allocations import Allocation, DeviceMemory


class TensorMemory(DeviceMemory):
    """Its image is the memory itself, so nothing is copied to the host and back."""

    def _whole_image(self) -> Any:
        return self.handle

    def upload(self) -> None:
        pass

    def check_upload(self) -> None:
        pass

    def download(self) -> None:
        pass

    def hold_back(self) -> Allocation:
        spare = Allocation(self._driver, len(self.handle))
        spare.handle.copy_(self.handle)
        self.handle.fill_(0xFF)
        return spare
