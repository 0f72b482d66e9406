"""Raw memory for a buffer. Checks read and write `image`, a host copy, wherever the memory is."""

import ctypes
import mmap
from functools import cache

import numpy as np

from opcase.ops.dtypes import Array

ALIGNMENT = 256


class Memory:
    """Aligned host memory, which is its own image."""

    def __init__(self, size: int) -> None:
        raw = np.empty(size + ALIGNMENT, np.uint8)
        start = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
        skip = -start % ALIGNMENT
        self.image: Array = raw[skip : skip + size]
        self.address = start + skip

    def upload(self) -> None:
        """Make the memory equal to the image."""

    def download(self) -> None:
        """Make the image equal to the memory."""


class FencedMemory(Memory):
    """Host memory between two protected pages, touching the one before it or the one after."""

    def __init__(self, size: int, side: str) -> None:
        page = mmap.PAGESIZE
        inside = -(-size // page) * page
        raw = np.frombuffer(mmap.mmap(-1, inside + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
        for fence in (0, page + inside):
            if _libc().mprotect(ctypes.c_void_p(raw.ctypes.data + fence), ctypes.c_size_t(page), 0):
                raise MemoryError("cannot protect a page")
        start = page if side == "before" else page + inside - size
        self.image = raw[start : start + size]
        self.address = raw.ctypes.data + start


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
