"""What a run was asked to do, in a form that crosses to workers."""

import os
from dataclasses import dataclass, field
from typing import Any

from opcase.machine import machine_memory

# The name of the device that is this machine itself.
HOST = "cpu"


def byte_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


@dataclass(frozen=True)
class Limits:
    """Each has a flag: file_size is --max-file-size, and so on."""

    file_size: int = 2 << 30
    depth: int = 32
    points: int = 1_000_000
    expression: int = 2000
    decompressed: int = 16 << 30
    # None leaves it to the machine that runs the test, which may not be the one that asked.
    memory: int | None = None
    rerun_elements: int = 1 << 22

    @property
    def usable_memory(self) -> int:
        return machine_memory() * 9 // 10 if self.memory is None else self.memory


@dataclass(frozen=True)
class Options:
    """The code to load, and the settings that bear on a verdict."""

    plugins: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    protos: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    # Where plugins that are named as modules are looked for, after the installed packages.
    import_roots: tuple[str, ...] = ()
    device: str = "cpu"
    compat: bool = False
    unchecked: frozenset[str] = frozenset()
    thorough: bool = False
    fail_on_weak: bool = False
    fail_on_skip: bool = False
    allow_outside_paths: bool = False
    # If there are any, only these ops' cases are run.
    ops: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    settings: tuple[dict[str, Any], ...] = ()
    limits: Limits = field(default_factory=Limits)
    dump: str = ""
    dump_text: bool = False
    all_criteria: bool = False
    perf_repeat: int = 0
    bench_seconds: float = 0.2
    # Whether results go to a journal, and so must say what they depend on.
    journaled: bool = False

    def checks(self, name: str) -> bool:
        return name not in self.unchecked

    @property
    def checks_history(self) -> bool:
        return self.checks("reruns") and self.checks("history")


def is_plugin_file(plugin: str) -> bool:
    """Whether a plugin is named by its path, rather than as a module."""
    return plugin.endswith(".py") or os.sep in plugin or os.path.isfile(plugin)
