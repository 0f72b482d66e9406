"""What a scheduler may ask of a session, in this process or in a worker."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opcase.call.abi import INCLUDE_DIR
from opcase.harness.collect import Collector
from opcase.harness.loaded import module_files
from opcase.harness.plugins import find_kernel
from opcase.harness.session import Session
from opcase.harness.tasks import run_test
from opcase.ops.registry import registry
from opcase.records import LeftOut, Result, Test


class Service:
    """Lists and runs tests, and says which files they depend on."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._collector = Collector(session)

    def tests(self, targets: Sequence[str], task: str) -> Iterator[Test]:
        """`targets` are ops for the task "guard", and files for the others."""
        collector = self._collector = Collector(self.session)
        if task == "guard":
            return collector.guard_tests(targets)
        if self.session.fingerprints:
            self.session.fingerprints.watch(targets)
        return collector.tests(targets, task)

    def census(self) -> LeftOut:
        return self._collector.left_out

    def run(self, test: Test) -> Result:
        return run_test(self.session, test)

    def fingerprints(self, tests: Sequence[Test]) -> list[str]:
        assert self.session.fingerprints
        return [self.session.fingerprints.of(test) for test in tests]

    def changed_files(self, loaded: Iterable[tuple[str, str]]) -> list[str]:
        assert self.session.fingerprints
        return self.session.fingerprints.changed(loaded)

    def kernel_origin(self, op_name: str, backend: str) -> str | None:
        """The file of this process's kernel, or None if it has no such kernel."""
        op = registry.op(op_name)
        kernel = find_kernel(op, backend) if op else None
        return os.path.realpath(kernel.origin) if kernel else None

    def case_files(self, file: str) -> list[str]:
        return self.session.cases.files(file)

    def import_path(self) -> list[str]:
        return sys.path

    def code_files(self) -> list[str]:
        """The user's files that the plugins and libraries were loaded from."""
        return sorted(
            file
            for file in module_files() | registry.library_sources
            if not Path(file).is_relative_to(INCLUDE_DIR)
            and "opcase_kernels" not in Path(file).parts
        )
