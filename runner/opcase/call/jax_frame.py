"""JAX arrays. They are immutable and have no strides, so a kernel sees only the values."""

from typing import Any

import jax
import numpy as np

from opcase.call.buffer import Buffer
from opcase.call.frame import Frame
from opcase.ops.dtypes import Array

_WIDE = ("float64", "int64", "uint64", "complex128")
_USER_X64 = bool(jax.config.read("jax_enable_x64"))


class JaxFrame(Frame):
    def launch(self) -> Any:
        return jax.block_until_ready(super().launch())

    def _prepare(self, second_poison: bool) -> None:
        # Without this JAX would silently narrow 64-bit inputs.
        wide = any(tensor.dtype in _WIDE for tensor in self.call.spec.values() if tensor)
        jax.config.update("jax_enable_x64", wide or _USER_X64)
        super()._prepare(second_poison)

    def _argument(self, buffer: Buffer) -> Any:
        return jax.device_put(buffer.view.copy())

    def _copy_to_host(self, value: Any) -> Array | None:
        return np.array(value) if isinstance(value, jax.Array | np.ndarray) else None

    def _shares(self, first: Any, second: Any) -> bool:
        return False
