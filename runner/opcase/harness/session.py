"""One process's view of a run: its plugins, its open cases, and the running of one test."""

import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opcase.call.frame import user_traceback
from opcase.case.plan import Plan
from opcase.case.settings import Configured
from opcase.engine.subject import Subject, check_memory
from opcase.engine.trial import Announce
from opcase.errors import CaseError, DeclarationError, Failure, Skip
from opcase.harness.cases import Cases
from opcase.harness.plugins import load_plugins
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
        self.cases = Cases(options)
        self._subject: Subject | None = None

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.options.backends or registry.user_backends or ["numpy"]))

    def plan(self, test: Test) -> Plan:
        plan = self.cases.plan(test)
        check_memory(plan, self.options)
        if self.memory_share is not None and plan.memory > self.memory_share:
            raise _NeedsRoom
        return plan

    def subject(self, test: Test) -> Subject:
        plan = self.plan(test)
        if self._subject is None or self._subject.plan is not plan:
            self.release()
            self._subject = Subject(plan, Path(test.file).parent, self.options)
        return self._subject

    def release(self) -> None:
        """Let go of the latest case's tensors."""
        self._subject = None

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
            result.line = self.cases.line(test, error)
            result.fail("case", self.cases.located(test, error))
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


class _NeedsRoom(Exception):
    pass


def _raised_by_op(error: Exception) -> bool:
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return any(file.endswith(("ops/hook.py", "ops/reference.py")) for file in files)
