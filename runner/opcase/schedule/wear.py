"""Noticing that kernels have leaked so much that another kernel's test could fail of it."""

import ctypes
import gc
import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress

# A worker may gain a quarter of its share of the memory, within these two bounds.
_LEAST_MEMORY_GAIN = 128 << 20
_MOST_MEMORY_GAIN = 1 << 30
# It may also use up a quarter of its spare descriptors, and at most this many.
_MOST_DESCRIPTOR_GAIN = 256
# Each numerical library may start a pool or two of a thread for each core.
_MOST_THREAD_GAIN = 64 + 4 * (os.cpu_count() or 1)
# Seconds between looks at the memory and the threads, neither of which grows much in less.
_INTERVAL = 0.02


class Wear:
    """Compares this process's memory, descriptors and threads with those before its first test."""

    def __init__(self, release: Callable[[], None]) -> None:
        """`release` drops the tensors that the runner itself holds."""
        self._release = release
        descriptors = _count("fd")
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - descriptors
        self._most_descriptors = descriptors + min(max(spare, 0) // 4, _MOST_DESCRIPTOR_GAIN)
        self._usual_memory = self._last_memory = _memory()
        self._usual_threads = self._last_threads = _count("task")
        self._backends: set[str] = set()
        self._next_look = 0.0

    def is_excessive(self, backend: str, memory_share: int) -> bool:
        """Asked after each test."""
        try:
            return _count("fd") > self._most_descriptors or self._has_grown(backend, memory_share)
        except OSError:  # there is no descriptor left to look with
            return True

    def _has_grown(self, backend: str, memory_share: int) -> bool:
        if backend in self._backends and time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _INTERVAL
        allowance = min(max(memory_share // 4, _LEAST_MEMORY_GAIN), _MOST_MEMORY_GAIN)
        memory, threads = _memory(), _count("task")
        if memory > self._usual_memory + allowance:
            self._free_memory()
            memory = _memory()
        if backend not in self._backends:
            # A backend's first test loads its framework, which a new worker would do again.
            self._backends.add(backend)
            self._usual_memory += max(memory - self._last_memory, 0)
            self._usual_threads += max(threads - self._last_threads, 0)
        self._last_memory, self._last_threads = memory, threads
        return (
            memory > self._usual_memory + allowance
            or threads > self._usual_threads + _MOST_THREAD_GAIN
        )

    def _free_memory(self) -> None:
        self._release()
        gc.collect()
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _count(folder: str) -> int:
    try:
        return len(os.listdir(f"/proc/self/{folder}"))
    except FileNotFoundError:
        return 0


def _memory() -> int:
    """Resident bytes that no file backs."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _size, resident, shared, *_ = file.read().split()
    except FileNotFoundError:
        return 0
    return (int(resident) - int(shared)) * resource.getpagesize()
