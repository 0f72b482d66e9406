"""One tensor's memory: guard bands and poison before a call, and what changed after it."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opcase.call.memory import FencedMemory, Memory
from opcase.errors import counted
from opcase.findings import Failure, Finding
from opcase.ops.dtypes import DTYPES, INTEGERS, Array, bits, numpy_dtype, same_bits
from opcase.ops.spec import TensorSpec, blocked, storage_length, view_of

BAND = 4096


class Placement(NamedTuple):
    """Where the buffers of a call lie."""

    # One element past an aligned address.
    misaligned: bool = False
    # "before" or "after": that end of the tensor touches a protected page.
    fence: str = ""
    alignment: int = 0
    # On a GPU: the contents arrive on the call's stream, after the call has been made.
    late: bool = False


def poison_byte(dtype: str, second: bool = False) -> int:
    """NaN in every float type. The second is finite, to show what a NaN hides."""
    if second:
        return 0x5A
    return 0xA5 if dtype in INTEGERS else 0xFF


def poison_element(dtype: str, second: bool) -> Array:
    raw = np.full(DTYPES[dtype].bytes_for(1), poison_byte(dtype, second), np.uint8)
    return raw.view(numpy_dtype(dtype)).reshape(())


@cache
def _input_poison(dtype: str, byte: int) -> np.unsignedinteger[Any]:
    """One bit off an output's poison, so that a stray read does not look like a missing write."""
    size = DTYPES[dtype].part.bytes_for(1)
    has_room = size > 1 or dtype in INTEGERS  # a float8 may have only that one NaN
    word: np.unsignedinteger[Any] = np.dtype(f"u{size}").type(
        int.from_bytes(bytes([byte]) * size) ^ has_room
    )
    return word


class Buffer:
    """A tensor between two guard bands, with a copy of what all of it held before the call."""

    def __init__(
        self, name: str, spec: TensorSpec, placement: Placement, allocate: Callable[[int], Memory]
    ) -> None:
        self.name, self.spec = name, spec
        self._element = DTYPES[spec.dtype].bytes_for(1)
        self.length = DTYPES[spec.dtype].bytes_for(storage_length(spec))
        self.start = BAND
        if placement.misaligned:
            self.start += self._element
        if placement.fence == "before":
            self.start = 0
        if placement.fence:
            after = -self.length % (placement.alignment or 1) if self.start else BAND
            self.memory: Memory = FencedMemory(self.start + self.length + after, placement.fence)
        else:
            self.memory = allocate(self.start + self.length + BAND + -self.length % 16)
        self.view = view_of(spec, self.memory.image, self.start)
        self._before = self.memory.image

    def load(self, values: Array | None, second_poison: bool, like: str = "") -> None:
        """Poison all of it, as its own dtype or `like` that one, then put the values in place."""
        image = self.memory.image
        byte = poison_byte(like or self.spec.dtype, second_poison)
        if values is None:
            image.fill(byte)
        else:
            word = _input_poison(self.spec.dtype, byte)
            image.view(word.dtype).fill(word)
            self.view[...] = blocked(self.spec, values)
        self._before = image.copy()
        self.memory.upload()

    def restore(self) -> None:
        self.memory.image[:] = self._before
        self.memory.upload()

    def check_untouched(self, role: str) -> None:
        self.memory.download()
        if not same_bits(self.memory.image, self._before):
            raise Failure(self._damage(role))

    def take(self) -> Array:
        self.memory.download()
        return self.view.copy()

    def check_surroundings(self, role: str) -> None:
        """Raises if a guard band or a stride gap was written."""
        self.memory.download()
        self.view[...] = view_of(self.spec, self._before, self.start)
        if not same_bits(self.memory.image, self._before):
            raise Failure(self._damage(role))

    def _damage(self, role: str) -> Finding:
        changed = np.flatnonzero(self.memory.image != self._before) - self.start
        first, last, tensor = int(changed[0]), int(changed[-1]), f"the {role} {self.name}".strip()
        if last >= self.length:
            size = counted(self._whole(last + 1 - self.length), "byte")
            detail = f"{tensor} was overrun by {size}, written past its end"
        elif first < 0:
            size = counted(self._whole(-first), "byte")
            detail = f"{tensor} was underrun by {size}, written before its start"
        else:
            return Finding("memory", self._damage_inside(tensor, first), self.name)
        return Finding("memory", detail, self.name, spoils_process=True)

    def _damage_inside(self, tensor: str, first_byte: int) -> str:
        before = view_of(self.spec, self._before, self.start)
        elements = np.argwhere(np.atleast_1d(bits(self.view) != bits(before)))
        if not len(elements):
            return f"a stride gap of {tensor} was written, at offset {first_byte // self._element}"
        index = tuple(elements[0].tolist())[: self.view.ndim]
        return (
            f"{tensor} was modified: {counted(len(elements), 'element')} of {self.view.size}, "
            f"first at {list(index)}, from {before[index]} to {self.view[index]}"
        )

    def _whole(self, count: int) -> int:
        """Whole elements, since a written byte may happen to equal the poison."""
        return count + -count % self._element
