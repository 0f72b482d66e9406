"""Opening case files: from a test's file, variant and point to the call that it describes."""

from collections.abc import Callable
from typing import Any

from opcase.case.plan import Plan, make_plan
from opcase.case.source import CaseFile
from opcase.case.sweep import Sweep
from opcase.errors import CaseError
from opcase.ops.lookup import op_for_case
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.records import Test


class Cases:
    """The case files of a run. Tests come sorted, so only the latest of each step is kept."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._latest: dict[str, tuple[object, Any]] = {}

    def _cached(self, kind: str, key: object, make: Callable[[], Any]) -> Any:
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest.pop(kind, None)
            self._latest[kind] = (key, make())
        return self._latest[kind][1]

    def source(self, file: str, content: bytes | None = None) -> CaseFile:
        source: CaseFile = self._cached(
            "source", (file, content), lambda: CaseFile(file, self._options.limits, content)
        )
        return source

    def op_name(self, file: str) -> str:
        try:
            return self._op_name(self.source(file))
        except CaseError:
            return ""

    def _op_name(self, source: CaseFile) -> str:
        if source.op_name or not self._options.compat:
            return source.op_name
        known = registry.op_names()
        return next(
            (folder.name for folder in source.path.absolute().parents if folder.name in known), ""
        )

    def sweep(self, test: Test) -> Sweep:
        def make() -> Sweep:
            source = self.source(test.file, test.content)
            name = self._op_name(source)
            if not name:
                empty = "" if source.node.ListFields() else "; the file is empty"
                raise CaseError(f"the case has no op_name{empty}")
            return Sweep(op_for_case(name), source.variants[test.variant], self._options.limits)

        sweep: Sweep = self._cached("sweep", (test.file, test.content, test.variant), make)
        return sweep

    def plan(self, test: Test) -> Plan:
        def make() -> Plan:
            sweep = self.sweep(test)
            if test.point < 0:
                for point in sweep.points():  # raises what collection met
                    sweep.name(point)
            return make_plan(sweep.draft(max(test.point, 0)))

        plan: Plan = self._cached("plan", (test.file, test.content, test.variant, test.point), make)
        return plan

    def located(self, test: Test, error: CaseError) -> str:
        """The error behind its file and line."""
        line = self.line(test, error)
        return f"{test.file}{f':{line}' if line else ''}: {error}" if test.file else str(error)

    def line(self, test: Test, error: CaseError) -> int:
        try:
            return (
                self.source(test.file, test.content).line(error, test.variant) if test.file else 0
            )
        except CaseError:
            return 0
