"""Running one project's tests under pytest."""

import inspect
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from opcase.arrays.frameworks import FRAMEWORKS
from opcase.commands.alone import Inquiry
from opcase.commands.rerun_lines import RerunCommands
from opcase.config import read_config, with_flags
from opcase.errors import NotSupported, UsageError
from opcase.ops.kernel import Kernel
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.records import Result, Test
from opcase.schedule.executor import InProcess, Schedule
from opcase.schedule.pool import Pool
from opcase.session import queries
from opcase.session.plugins import find_kernel
from pytest_opcase import CLOSERS, DECLARERS

_POINTER_LIBRARIES = ("ctypes", "cffi", "_cffi_backend", "triton")


class Runner:
    """Python kernels run in pytest's own process; compiled ones, and timed ones, in a worker."""

    def __init__(self, config: pytest.Config, project_file: Path | None) -> None:
        options = vars(config.option).items()
        self._flags = {k.removeprefix("opcase_"): v for k, v in options if k.startswith("opcase_")}
        self._declarers = config.stash[DECLARERS]
        self.folder = Path.cwd()
        project = read_config(project_file)
        xdist_worker = getattr(config, "workerinput", {}).get("workerid", "gw0")
        turn = int(re.sub(r"\D", "", xdist_worker) or 0)
        self._options = with_flags(project.options, self._flags).in_turn(turn)
        timeout = project.timeout if self._flags["timeout"] is None else self._flags["timeout"]
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"--opcase-timeout takes seconds, not {timeout}")
        self._schedule = Schedule() if timeout is None else Schedule(timeout=timeout)
        self._wants_timeout = bool(timeout)
        self._local = InProcess(self._options)
        self._declarers.after_import(None)
        self._pool: Pool | None = None
        # By kernel: why a worker cannot run it, or "" if it can.
        self._obstacles: dict[Kernel, str] = {}
        self._inquiry = Inquiry(lambda device: self._fresh_pool())
        config.add_cleanup(self._close)
        config.stash.setdefault(CLOSERS, []).append(self._close)

    def tests(self, targets: Sequence[str], task: str) -> list[Test]:
        tests, _ = self._local.list_tests(targets, task)
        return tests

    def rerun_commands(self, files: Sequence[str], tests: Sequence[Test]) -> RerunCommands:
        return RerunCommands(self._options_elsewhere(), self._schedule.timeout, files, tests)

    def run(self, test: Test, commands: RerunCommands) -> Result:
        result = self._result_of(test)
        if result.status == "failed":
            commands = commands.where_it_ran(result)
            result.extras["rerun"] = commands.command(test)
        if self._options.checks_history and not self._flags["in_process"]:
            self._inquiry.see(test, result, commands)
        return result

    def _result_of(self, test: Test) -> Result:
        kernel = _kernel_of(test)
        if kernel is None or self._flags["in_process"]:
            return self._local.run_one(test)
        needs_worker = FRAMEWORKS[kernel.framework].has_raw_pointers or self._flags["workers"]
        if not (needs_worker or self._wants_timeout or _hands_out_pointers(kernel)):
            return self._local.run_one(test)
        if kernel not in self._obstacles:
            self._obstacles[kernel] = self._obstacle(kernel)
        obstacle = self._obstacles[kernel]
        if not obstacle:
            return self._workers().run_one(test)
        if needs_worker:
            return Result.of(test, "failed", "case", f"{obstacle}; see --opcase-in-process")
        result = self._local.run_one(test)
        if self._wants_timeout:
            result.warnings.insert(0, f"the timeout does not apply, since {obstacle}")
        return result

    def _obstacle(self, kernel: Kernel) -> str:
        """A worker must have this very kernel, or it would skip the test or run another."""
        try:
            files = self._workers().ask(queries.kernel_files, kernel.op.name, kernel.backend)
        except UsageError as error:
            self._close()
            return f"a worker could not start: {error}"
        # Each process may build a library of its own.
        is_compiled = FRAMEWORKS[kernel.framework].is_compiled
        if files and (is_compiled or os.path.realpath(kernel.origin) in files):
            return ""
        return "a worker lacks the kernel, which no file declares as it is imported"

    def _fresh_pool(self) -> Pool:
        return Pool(replace(self._options_elsewhere(), dump=""), self._schedule)

    def _workers(self) -> Pool:
        self._pool = self._pool or Pool(self._options_elsewhere(), self._schedule)
        return self._pool

    def _options_elsewhere(self) -> Options:
        """Another process also needs what a conftest.py declared in this one."""
        files = [as_typed(Path(file)) for file in self._declarers.files]
        return replace(self._options, plugins=(*files, *self._options.plugins))

    def _close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None


def as_typed(path: Path) -> str:
    """A path as the command line would be given it."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _hands_out_pointers(kernel: Kernel) -> bool:
    """Whether its module uses a library through which a protected page would crash pytest."""
    names = getattr(inspect.unwrap(kernel.function), "__globals__", {}).values()
    modules = (
        value.__name__ if inspect.ismodule(value) else type(value).__module__ for value in names
    )
    return any(str(name).partition(".")[0] in _POINTER_LIBRARIES for name in modules)


def _kernel_of(test: Test) -> Kernel | None:
    op = registry.op(registry.op_name_of(test.suite))
    try:
        return find_kernel(op, test.backend) if op else None
    except NotSupported:
        return None
