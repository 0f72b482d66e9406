"""JAX arrays. They are immutable and have no strides, so a kernel sees only the values."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from opcase.arrays.dtypes import DTYPES, INTEGERS, PACKED
from opcase.arrays.packing import unpacked
from opcase.call.buffer import Buffer
from opcase.call.devices.host import Device
from opcase.call.frame import Frame
from opcase.call.isolation import Switch, switched
from opcase.findings import failure
from opcase.options import HOST


def _flag(name: str) -> Switch:
    return Switch(partial(getattr, jax.config, name), partial(jax.config.update, name))


# This allows 64-bit arrays, and makes float64 the default type too.
_X64 = _flag("jax_enable_x64")
# This only allows them. Older releases lack it.
_EXPLICIT_X64 = "jax_explicit_x64_dtypes"


class JaxFrame(Frame):
    """Gives a kernel copies of the buffers, on --device or else on JAX's default device."""

    other_array_types = (np.ndarray,)
    switches = (_X64, _flag("jax_default_matmul_precision"))

    def _open(self, device: str) -> Device:
        named, self._target = Device(device), None
        if device != HOST:
            try:
                self._target = jax.devices(named.kind)[named.index]
            except (RuntimeError, IndexError):
                found = ", ".join(map(str, jax.devices()))
                detail = f"JAX cannot run the kernel on --device {device}; it has {found}"
                raise failure("device", detail) from None
        # The buffers stay on the host, since JAX makes copies of its own.
        return named

    def _argument(self, buffer: Buffer) -> Any:
        values = buffer.view.copy()
        if buffer.tensor.dtype in PACKED:  # JAX has these types itself
            values = unpacked(values, buffer.tensor.dtype)
        with switched({_X64: True}):  # or JAX would silently narrow 64-bit inputs
            return jax.device_put(values, self._target)

    def restore_in_place(self) -> None:
        super().restore_in_place()
        if any(array.is_deleted() for array in self._given.values()):  # they were donated
            self._prepare(self.has_second_poison)

    def _invoke(self) -> Any:
        device = jax.default_device(self._target) if self._target else nullcontext()
        with switched(self._room_for_64_bits()), device:
            return jax.block_until_ready(super()._invoke())

    def _room_for_64_bits(self) -> dict[Switch, Any]:
        """No more than the call needs, so that int64 indices leave the default float type alone."""
        spec = self.call.inputs | self.call.outputs
        wide = [name for name, tensor in spec.items() if DTYPES[tensor.dtype].part.bits == 64]
        if not wide:
            return {}
        only_indices = all(spec[n].dtype in INTEGERS and n not in self.call.outputs for n in wide)
        if only_indices and hasattr(jax.config, _EXPLICIT_X64):
            return {_flag(_EXPLICIT_X64): "allow"}
        return {_X64: True}

    def _is_guarded(self, array: Any) -> bool:
        return True  # a function of values has no memory to misuse

    def _wrong_place(self, array: Any) -> str:
        if self._target is None:
            return ""
        if isinstance(array, np.ndarray):
            return HOST
        others = array.devices() - {self._target}
        return ", ".join(sorted(f"{device.platform}:{device.id}" for device in others))

    def _shares(self, first: Any, second: Any) -> bool:
        return False
