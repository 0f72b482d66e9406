"""The memory and the cores that this process may use, within any container or batch job."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

# Passes on a limit that the system does not enforce, such as a Dask worker's.
MEMORY_VARIABLE = "OPCASE_WORKER_MEMORY"
_PROCESS = Path("/proc/self")
# Fewer parts are not worth starting threads for.
_FEWEST_SHARED_PARTS = 8


@cache
def machine_memory() -> int:
    """Bytes of memory on this machine, or in this container or job if that has less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if MEMORY_VARIABLE in os.environ:
        limits.append(int(os.environ[MEMORY_VARIABLE]))
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


@cache
def cpu_quota() -> int | None:
    """How many cores' worth of time this container or job may use, if that is limited."""
    quotas = []
    for group in _control_groups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min(cores, cpu_quota() or cores)


def on_all_cores(work: Callable[[_T], _R], parts: Sequence[_T]) -> Iterator[_R]:
    """As `map`, for work that NumPy does outside the interpreter's lock."""
    if len(parts) < _FEWEST_SHARED_PARTS:
        yield from map(work, parts)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(usable_cores()) as pool:
        yield from pool.map(work, parts)


def _control_groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup, in version 1 and 2, and of the groups around it."""
    own_groups: dict[str, Path] = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        own_groups |= dict.fromkeys(controllers.split(","), Path(group))
    folders = []
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if system.startswith("cgroup2 "):
            own = own_groups.get("")
        elif system.startswith("cgroup ") and controller in system.split()[-1].split(","):
            own = own_groups.get(controller)
        else:
            continue
        # In a container, what is mounted may be a part of the tree that /proc names in full.
        root, place = mount.split()[3:5]
        inner = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        folders += [place / group for group in (inner, *inner.parents)]
    return folders


def _numbers(*files: Path) -> list[int]:
    """The limits in those of the files that exist. "max" and -1, which are none, are left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def free_memory() -> int:
    """The bytes that nothing uses at present."""
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cache_folder() -> Path:
    """Where compiled libraries are kept."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opcase")
    return Path(os.environ.get("OPCASE_CACHE_DIR") or usual).absolute()
