"""NumPy's allocations, through its interface for an allocator of one's own."""

import ctypes as c
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from opcase.call.allocations import Allocations
from opcase.call.buffer import outside_damage, poison_byte
from opcase.findings import Failure
from opcase.native.helpers import own_library

# Where PyDataMem_SetHandler is in NumPy's table of C functions.
_SET_HANDLER = 304


class _Damage(c.Structure):
    _fields_ = [(name, c.c_size_t) for name in ("count", "address", "size", "before", "after")]


class _Allocator(NamedTuple):
    """native/allocator.c, and what installs it for the calling thread."""

    library: Any
    capsule: object
    # Returns the one before.
    install: Any


@cache
def _allocator() -> _Allocator | None:
    if not (library := own_library("allocator.c")):
        return None
    pointer_in = c.PYFUNCTYPE(c.POINTER(c.c_void_p), c.py_object, c.c_char_p)
    new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_void_p, c.c_void_p)
    table = pointer_in(("PyCapsule_GetPointer", c.pythonapi))(_core()._ARRAY_API, None)
    parts = (c.addressof(c.c_char.in_dll(library, name)) for name in ("handler", "capsule_name"))
    capsule = new_capsule(("PyCapsule_New", c.pythonapi))(*parts, None)
    return _Allocator(library, capsule, c.PYFUNCTYPE(c.py_object, c.py_object)(table[_SET_HANDLER]))


def _core() -> Any:
    """NumPy 2 has renamed it."""
    names = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
    return next(sys.modules[name] for name in names if name in sys.modules)


def numpy_allocations(second_poison: bool) -> Allocations:
    """Without a C compiler, nothing is guarded."""
    allocator = _allocator()
    return _NumpyAllocations(allocator, second_poison) if allocator else Allocations()


class _NumpyAllocations(Allocations):
    """An allocator is told no dtype, so everything gets the poison of a float."""

    def __init__(self, allocator: _Allocator, second_poison: bool) -> None:
        self._allocator, self._second_poison, self._damage = allocator, second_poison, _Damage()

    def __enter__(self) -> Self:
        self._allocator.library.begin_call(poison_byte("float32", self._second_poison))
        self._before = self._allocator.install(self._allocator.capsule)
        return self

    def __exit__(self, *error: Any) -> None:
        self._allocator.install(self._before)
        self._allocator.library.end_call(c.byref(self._damage))

    @property
    def are_worth_watching(self) -> bool:
        return bool(self._damage.count)

    def guards(self, array: Any) -> bool:
        """A scalar has no memory that a kernel could write."""
        return isinstance(array, np.generic) or _core().get_handler_name(_owner(array)) == "opcase"

    def poisoned(self, array: Any) -> bool:
        return self.guards(array) and (self._second_poison or array.dtype.kind not in "iub")

    def check_bands(self, outputs: Mapping[str, Any]) -> None:
        damage = self._damage
        if not damage.address:
            return
        arrays = {n: x for n, x in outputs.items() if isinstance(x, np.ndarray)}
        name = next((n for n, x in arrays.items() if _owner(x).ctypes.data == damage.address), "")
        words = f"the output {name}" if name else f"an array of {damage.size} bytes"
        words += ", which the kernel made,"
        element = arrays[name].itemsize if name else 1
        raise Failure(outside_damage(words, name, damage.before, damage.after, element))


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
