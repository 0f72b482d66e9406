"""One process's view of a run: its plugins, its open cases, and the running of one test."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opcase.call.frame import user_traceback
from opcase.case.plan import Plan, make_plan
from opcase.case.settings import Configured
from opcase.case.source import CaseFile
from opcase.case.sweep import Sweep
from opcase.engine.plugins import load_plugins
from opcase.engine.subject import Subject, check_memory
from opcase.engine.trial import Announce
from opcase.errors import CaseError, DeclarationError, Failure, Skip
from opcase.ops.lookup import op_for_case
from opcase.ops.registry import registry
from opcase.options import Options
from opcase.records import NEEDS_ROOM, Result, Test

Task = Callable[["Session", Test, Result], None]


class Session:
    def __init__(self, options: Options, announce: Announce = lambda stage: None) -> None:
        self.options, self.announce = options, announce
        load_plugins(options)
        self.configured = Configured(options)
        # A test that needs more bytes than this is handed back, to be run alone.
        self.memory_share: int | None = None
        # Facts about whole sweeps, by file and variant.
        self.notes: dict[tuple[str, int], Any] = {}
        self._latest: dict[str, tuple[object, Any]] = {}

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.options.backends or registry.user_backends or ["numpy"]))

    def _cached(self, kind: str, key: object, make: Callable[[], Any]) -> Any:
        """Tests come sorted, so the latest of each kind is all that is worth keeping."""
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest.pop(kind, None)
            self._latest[kind] = (key, make())
        return self._latest[kind][1]

    def source(self, test: Test) -> CaseFile:
        key = (test.file, test.content)
        source: CaseFile = self._cached(
            "source", key, lambda: CaseFile(test.file, self.options.limits, test.content)
        )
        return source

    def op_name(self, file: str) -> str:
        try:
            return self._op_name(self.source(Test("", "", "", file)))
        except CaseError:
            return ""

    def _op_name(self, source: CaseFile) -> str:
        if source.op_name or not self.options.compat:
            return source.op_name
        known = registry.op_names()
        return next(
            (folder.name for folder in source.path.absolute().parents if folder.name in known), ""
        )

    def sweep(self, test: Test) -> Sweep:
        def make() -> Sweep:
            source = self.source(test)
            name = self._op_name(source)
            if not name:
                empty = "" if source.node.ListFields() else "; the file is empty"
                raise CaseError(f"the case has no op_name{empty}")
            return Sweep(op_for_case(name), source.variants[test.variant], self.options.limits)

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
        check_memory(plan, self.options)
        if self.memory_share is not None and plan.memory > self.memory_share:
            raise _NeedsRoom
        return plan

    def subject(self, test: Test) -> Subject:
        plan, folder = self.plan(test), Path(test.file).parent
        key = (test.file, test.content, test.variant, test.point)
        subject: Subject = self._cached("subject", key, lambda: Subject(plan, folder, self.options))
        return subject

    def release(self) -> None:
        """Let go of the latest case's tensors."""
        self._latest.pop("subject", None)

    def run(self, test: Test, task: Task) -> Result:
        """Whatever happens becomes the test's result."""
        result, started = Result.of(test), time.perf_counter()
        try:
            task(self, test, result)
        except Skip as skip:
            result.status, result.message = "skipped", str(skip)
            if self.options.fail_on_skip:
                result.fail("skip", f"skipped, which --fail-on-skip makes a failure: {skip}")
        except Failure as failure:
            result.fail(failure.cause, str(failure))
            result.extras |= failure.extras
        except CaseError as error:
            result.line = self.line(test, error)
            result.fail("case", self.located(test, error))
        except _NeedsRoom:
            result.cause = NEEDS_ROOM
        except MemoryError:
            result.fail("case", "the test ran out of memory, although it is under --max-memory")
        except DeclarationError as error:
            result.fail("reference", f"the op or the kernel is declared wrongly: {error}")
        except Exception as error:
            if _raised_by_op(error):
                result.fail("reference", f"the op's own code failed: {user_traceback(error)}")
            else:
                result.fail("internal", f"an internal error in opcase:\n{traceback.format_exc()}")
        result.seconds = time.perf_counter() - started
        return result

    def located(self, test: Test, error: CaseError) -> str:
        """The error behind its file and line."""
        line = self.line(test, error)
        return f"{test.file}{f':{line}' if line else ''}: {error}" if test.file else str(error)

    def line(self, test: Test, error: CaseError) -> int:
        try:
            return self.source(test).line(error, test.variant) if test.file else 0
        except CaseError:
            return 0


class _NeedsRoom(Exception):
    pass


def _raised_by_op(error: Exception) -> bool:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return any(file.endswith(("ops/hook.py", "ops/reference.py")) for file in files)
