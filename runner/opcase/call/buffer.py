"""One tensor's memory: guard bands and poison before a call, and what changed after it."""

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import (
    DTYPES,
    INTEGERS,
    PACKED,
    WITHOUT_NEGATIVE_ZERO,
    Array,
    bits,
    numpy_dtype,
)
from opcase.arrays.neutral import Placed, namespace, to_host, typed_view
from opcase.arrays.packing import unpacked
from opcase.arrays.spec import (
    TensorSpec,
    from_storage,
    in_bytes,
    is_plain,
    is_sparse,
    occupied,
    origin,
    storage_length,
    to_storage,
)
from opcase.call.devices.host import Device
from opcase.call.memory import ALIGNMENT, BAND, Memory, SparseMemory
from opcase.errors import counted
from opcase.findings import MODIFIED, Failure, Finding

_WITHOUT_OFFSET = "from the allocation's first byte, as if the tensor's offset in it were ignored"
# Below so many bytes, poison for all of a buffer is quicker than poison for each band.
_FILLED_WHOLE = 1 << 16
# Takes a size, an alignment and the side of a fence.
Allocate = Callable[[int, int, str], Memory]


class Placement(NamedTuple):
    """Where the buffers of a call lie."""

    # The buffers that start one element past an aligned address.
    misaligned: frozenset[str] = frozenset()
    # "before" or "after": that end of the tensor touches a protected page.
    fence: str = ""
    # The bytes that they must start on a multiple of, if that matters.
    alignment: int = 0
    # On a device: the contents arrive on the call's stream, after the call has been made.
    late: bool = False
    # On a device: its memory on the chip, such as shared memory, holds NaN when the call starts.
    dirty_scratch: bool = False
    # Whether what the kernel allocates gets guard bands too, which takes some of the call's time.
    guards_allocations: bool = True

    def of(self, name: str) -> tuple[bool, str, int]:
        """All that it says of where one buffer lies."""
        return name in self.misaligned, self.fence, self.alignment


def poison_byte(dtype: str, second: bool = False) -> int:
    """NaN in every float type that has one. The second is finite, to show what a NaN hides."""
    if second:
        return 0x5A
    if dtype in WITHOUT_NEGATIVE_ZERO:
        return 0x80
    return 0xA5 if dtype in INTEGERS or dtype in PACKED else 0xFF


def poison_values(spec: TensorSpec, second: bool) -> Array:
    """What a poisoned tensor holds, in a shape that broadcasts to its own."""
    byte = poison_byte(spec.dtype, second)
    if spec.dtype in PACKED:
        return from_storage(spec, np.full(spec.storage_shape, byte, np.uint8))
    raw = np.full(DTYPES[spec.dtype].bytes_for(1), byte, np.uint8)
    return raw.view(numpy_dtype(spec.dtype)).reshape(())


@cache
def _input_poison(dtype: str, byte: int) -> bytes:
    """One bit off an output's poison, so that a stray read does not look like a missing write."""
    size = DTYPES[dtype].part.bytes_for(1)
    has_room = size > 1 or dtype in INTEGERS  # a float8 may have only that one NaN
    return (int.from_bytes(bytes([byte]) * size) ^ has_room).to_bytes(size, sys.byteorder)


class _Part(NamedTuple):
    """A stretch of a buffer's memory that is poisoned and checked."""

    start: int
    now: Placed
    before: Placed


class Buffer:
    """A tensor between two guard bands, with a copy of what all of it held before the call."""

    def __init__(
        self,
        name: str,
        spec: TensorSpec,
        placement: Placement,
        device: Device,
        allocate: Allocate | None = None,
    ) -> None:
        """`allocate` takes the place of the device's own."""
        # The tensor as the call has it, and as it lies in memory. They differ if it is packed.
        self.name, self.tensor, self.place = name, spec, placement.of(name)
        # What was last loaded, and whether a check has since found all of it as it was.
        self._loaded: tuple[Placed | None, bool] = None, False
        self._is_intact = False
        self.spec = spec = in_bytes(spec)
        self._element, self._is_on_device = DTYPES[spec.dtype].bytes_for(1), not device.is_host
        self.length = self._element * storage_length(spec)
        alignment = placement.alignment or 1
        self.start, after = BAND + -BAND % alignment, BAND + -self.length % 16
        if name in placement.misaligned:
            self.start += self._element
        if placement.fence == "before":
            self.start = 0
        if placement.fence == "after":
            after = -self.length % alignment
        if not placement.fence:  # whole words are compared faster
            after += -(self.start + self.length + after) % 8
        self._allocate(self.start + self.length + after, placement, device, allocate)

    def _allocate(
        self, size: int, placement: Placement, device: Device, allocate: Allocate | None
    ) -> None:
        if device.is_host and is_sparse(self.spec):
            self.memory: Memory = SparseMemory(size)
            self._before: Placed = SparseMemory(size).image
            parts = map(self._with_bands, occupied(self.spec))
            self._watched = [
                _Part(at.start, self.memory.image[at], self._before[at]) for at in parts
            ]
        else:
            alignment = math.lcm(placement.alignment or 1, ALIGNMENT)
            self.memory = (allocate or device.allocate)(size, alignment, placement.fence)
            self._before = namespace(self.memory.image).empty_like(self.memory.image)
            self._watched = [_Part(0, *map(neutral.as_words, (self.memory.image, self._before)))]
        self.view = typed_view(self.memory.image, self.spec, self.start)

    def _with_bands(self, stretch: range) -> slice:
        first, stop = (self.start + at * self._element for at in (stretch.start, stretch.stop))
        return slice(first - BAND, stop + BAND)

    @property
    def first_element(self) -> int:
        """Its offset in the memory, in bytes."""
        return self.start + origin(self.spec) * self._element

    def load(self, values: Placed | None, second_poison: bool, like: str = "") -> None:
        """Poison all of it, as its own dtype or `like` that one, then put the values in place."""
        is_same = values is self._loaded[0] and second_poison == self._loaded[1]
        is_ready, self._is_intact = is_same and self._is_intact, False
        if is_ready:
            return
        self._loaded, image = (values, second_poison), self.memory.image
        byte = poison_byte(like or self.spec.dtype, second_poison)
        word = bytes([byte]) if values is None else _input_poison(self.spec.dtype, byte)
        if values is None or self.spec.strides or self.length < _FILLED_WHOLE:
            poisoned = [now for _, now, _ in self._watched]
        else:
            poisoned = [image[: self.start], image[self.start + self.length :]]
        for part in poisoned:
            neutral.fill(part, word)
        if values is not None:
            stored = values if is_plain(self.tensor) else to_storage(self.tensor, to_host(values))
            self.view[...] = neutral.like(stored, image)
        for _, now, before in self._watched:
            before[...] = now
        self.memory.upload()

    def restore(self) -> None:
        for _, now, before in self._watched:
            now[...] = before
        self.memory.upload()

    def check_untouched(self, role: str) -> None:
        self.memory.download()
        self._check_unchanged(role)
        self._is_intact = True

    def take(self) -> Placed:
        self.memory.download()
        return neutral.dense_copy(self.view)

    def check_surroundings(self, role: str) -> None:
        """Raises if a guard band or a stride gap was written."""
        self.memory.download()
        self.view[...] = typed_view(self._before, self.spec, self.start)
        self._check_unchanged(role)

    def _check_unchanged(self, role: str) -> None:
        for start, now, before in self._watched:
            if not neutral.same_bits(now, before):
                xp = namespace(now)
                (changed,) = xp.nonzero(now.view(xp.uint8) != before.view(xp.uint8))
                first, last = (int(changed[at]) + start - self.start for at in (0, -1))
                raise Failure(self._damage(role, first, last))

    def _damage(self, role: str, first: int, last: int) -> Finding:
        tensor = f"the {role} {self.name}".strip()
        if first < 0 or last >= self.length:
            found = outside_damage(tensor, self.name, -first, last + 1 - self.length, self._element)
            is_at_base = self._is_on_device and self.start + first < self._element
            return found._replace(patterns=(_WITHOUT_OFFSET,)) if is_at_base else found
        before, now = to_host(typed_view(self._before, self.spec, self.start)), to_host(self.view)
        if self.tensor.dtype in PACKED:
            before, now = unpacked(before, self.tensor.dtype), unpacked(now, self.tensor.dtype)
        elements = np.argwhere(np.atleast_1d(bits(now) != bits(before)))
        if not len(elements):
            detail = f"a stride gap of {tensor} was written, at offset {first // self._element}"
            return Finding("memory", detail, self.name)
        index = tuple(elements[0].tolist())[: self.view.ndim]
        detail = (
            f"{tensor} was modified: {counted(len(elements), 'element')} of {now.size}, "
            f"first at {list(index)}, from {before[index]} to {now[index]}"
        )
        return Finding("memory", detail, self.name, kind=MODIFIED)


def outside_damage(words: str, name: str, before: int, after: int, element: int) -> Finding:
    """For a write so many bytes before a tensor or after it."""
    count = after if after > 0 else before
    # Whole elements, since a written byte may happen to equal the poison.
    size = counted(count + -count % element, "byte")
    detail = f"{words} was underrun by {size}, written before its start"
    if after > 0:
        detail = f"{words} was overrun by {size}, written past its end"
    return Finding("memory", detail, name, spoils_process=True)
