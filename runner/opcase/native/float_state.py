"""The processor's floating-point modes: rounding, flushing to zero, precision and traps.

They belong to the thread, so whoever changes them changes the reference and every other kernel.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class _Register(NamedTuple):
    """A control register, as the C library's fenv_t holds it."""

    name: str
    offset: int
    default: int
    # The bits of each mode. The others only record what has happened, such as an overflow.
    modes: dict[str, int]


_REGISTERS = {
    ("Linux", "x86_64"): (
        _Register(
            "MXCSR",
            28,
            0x1F80,
            {
                "flush-to-zero": 0x8000,
                "denormals-are-zero": 0x40,
                "rounding": 0x6000,
                "traps": 0x1F80,
            },
        ),
        _Register(
            "the x87 control word", 0, 0x37F, {"rounding": 0xC00, "precision": 0x300, "traps": 0x3F}
        ),
    ),
    ("Linux", "aarch64"): (
        _Register(
            "FPCR", 0, 0, {"flush-to-zero": 0x1080000, "rounding": 0xC00000, "traps": 0x9F00}
        ),
    ),
}.get((os.uname().sysname, os.uname().machine), ())
# Each register with its word in the state, and the bits of all its modes.
_MASKS = [(each, each.offset // 4, sum(each.modes.values())) for each in _REGISTERS]
# Larger than any fenv_t.
_State = ctypes.c_uint32 * 16
_libc = ctypes.CDLL(None)


def _current() -> ctypes.Array[ctypes.c_uint32]:
    state = _State()
    _libc.fegetenv(state)
    return state


def reset() -> str:
    """Put every mode back to its default. Returns those that were not at it, in words."""
    state, changes = _current(), []
    for register, word, mask in _MASKS:
        if changed := (state[word] ^ register.default) & mask:
            names = [name for name, bits in register.modes.items() if bits & changed]
            changes.append(f"{' and '.join(names)} in {register.name}")
            state[word] ^= changed
    if changes:
        _libc.fesetenv(state)
    return ", ".join(changes)


@contextmanager
def default_modes() -> Iterator[str]:
    """Runs its body in the default modes, and yields what `reset` says of the caller's."""
    callers = _current()
    try:
        yield reset()
    finally:
        _libc.fesetenv(callers)
