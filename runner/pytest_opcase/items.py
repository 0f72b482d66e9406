"""opcase's tests as pytest items."""

import inspect
import os
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from opcase.config import config_file, read_config, with_flags
from opcase.errors import NotSupported, UsageError
from opcase.harness.plugins import find_kernel
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.records import Result, Test
from opcase.report.gtest_files import properties_of
from opcase.report.text import failure_text, safe, score_lines, where_to_look
from opcase.schedule.executor import InProcess, Schedule
from opcase.schedule.pool import Pool
from opcase.workflows.rerun import RerunCommands
from opcase.workflows.selection import is_disabled
from pytest_opcase import MISUSE

_RUNNERS = pytest.StashKey[dict[Path | None, "Runner"]]()


class OpcaseWarning(UserWarning):
    pass


class Runner:
    """Python kernels run in pytest's own process, and compiled ones in a worker."""

    def __init__(self, config: pytest.Config, project_file: Path | None) -> None:
        options = vars(config.option).items()
        self._flags = {k.removeprefix("opcase_"): v for k, v in options if k.startswith("opcase_")}
        self.folder = Path.cwd()
        project = read_config(project_file)
        self.options = with_flags(project.options, self._flags)
        timeouts = (self._flags["timeout"], project.timeout, Schedule.timeout)
        self.timeout: float = next(timeout for timeout in timeouts if timeout is not None)
        self.local = InProcess(self.options)
        self._pool: Pool | None = None
        config.add_cleanup(lambda: self._pool.close() if self._pool else None)

    def tests(self, targets: list[str], task: str) -> list[Test]:
        tests: list[Test] = self.local.ask("tests", targets, task)
        return tests

    def run(self, test: Test) -> Result:
        op = registry.op(test.suite)
        try:
            kernel = find_kernel(op, test.backend) if op else None
        except NotSupported:
            kernel = None
        if (
            not kernel
            or self._flags["in_process"]
            or not (kernel.framework == "c" or self._flags["workers"])
        ):
            return self.local.run_one(test)
        self._pool = self._pool or Pool(self._worker_options(), Schedule(timeout=self.timeout))
        return self._pool.run_one(test)

    def _worker_options(self) -> Options:
        """A worker also needs what a conftest.py registered in this process."""
        ours = str(Path(inspect.getfile(Test)).parent)
        files = [
            file
            for file in registry.user_files
            if os.path.isfile(file) and not file.startswith(ours)
        ]
        return replace(self.options, plugins=(*self.options.plugins, *files))


def runner_of(config: pytest.Config, paths: list[str]) -> Runner:
    """One for each project, since pytest may collect several."""
    runners, project_file = config.stash.setdefault(_RUNNERS, {}), config_file(paths)
    if project_file not in runners:
        runners[project_file] = Runner(config, project_file)
    return runners[project_file]


def _items(parent: pytest.Collector, targets: list[str], task: str) -> Iterator["CaseItem"]:
    if MISUSE not in parent.config.stash:
        try:
            runner = runner_of(parent.config, targets or parent.config.args[:1])
            tests = runner.tests(targets, task)
        except UsageError as error:
            # One message for the run, rather than a collection error for every file.
            parent.config.stash[MISUSE] = f"opcase: {error}"
            if hasattr(parent.config, "workerinput"):  # xdist shows nothing else of a worker's
                raise parent.CollectError(parent.config.stash[MISUSE]) from None
        else:
            for test in tests:
                yield CaseItem.from_parent(parent, name=test.name, test=test, runner=runner)


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        is_near = self.path.is_relative_to(Path.cwd())
        return _items(self, [os.path.relpath(self.path) if is_near else str(self.path)], "run")


class Guards(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        return _items(self, [], "guard")


def guard_items(session: pytest.Session) -> list[pytest.Item]:
    collector = Guards.from_parent(session, name="opcase_guards", nodeid="opcase_guards")
    return list(session.genitems(collector))


class CaseItem(pytest.Item):
    def __init__(self, *, test: Test, runner: Runner, **node: Any) -> None:
        super().__init__(**node)
        self.test, self._runner = test, runner

    def runtest(self) -> None:
        if is_disabled(self.test.name):
            self._skip("the case is disabled")
        runner = self._runner
        with chdir(runner.folder):  # another test may have moved, and paths are relative
            result = runner.run(self.test)
        self.user_properties += properties_of(result).items()
        if lines := score_lines(result):
            self.add_report_section("call", "scores", "\n".join(lines))
        if "xfail" in result.extras:
            raise pytest.xfail.Exception(safe(result.warnings[-1]), pytrace=False)
        for warning in result.warnings:
            self.warn(OpcaseWarning(safe(f"{self.name}: {warning}")))
        if result.status == "skipped":
            self._skip(result.message)
        if result.status == "failed":
            commands = RerunCommands(runner.options, runner.timeout, [self.test.file])
            result.extras["rerun"] = commands.command(self.test)
            pytest.fail("\n".join([failure_text(result), *where_to_look(result)]), pytrace=False)

    def _skip(self, reason: str) -> None:
        raise pytest.skip.Exception(safe(reason), _use_item_location=True)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
