"""Whether a failure needs the calls that came before it, found by trying it in fresh workers."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from opcase.commands.rerun_lines import RerunCommands
from opcase.errors import UsageError, counted
from opcase.findings import Blame, blame_for
from opcase.records import Result, Test
from opcase.schedule.pool import Pool

# Each try costs a process, so only a run's first failures get one, and one for each kernel.
_MOST_TRIED = 3
# The search for the earlier test that is to blame ends after this long.
_SEARCH_SECONDS = 60.0
_MOST_NAMED = 4


class Inquiry:
    """Is shown every result in order, and adds what it finds to a failure's message."""

    def __init__(self, fresh_pool: Callable[[str], Pool]) -> None:
        """`fresh_pool` is given the failure's device, if the run has several."""
        self._fresh_pool, self._device = fresh_pool, ""
        # What each process has run, in order.
        self._earlier: dict[int, list[Test]] = defaultdict(list)
        self._tried: set[tuple[str, str]] = set()

    def see(self, test: Test, result: Result, commands: RerunCommands) -> None:
        earlier = self._earlier[result.process]
        if self._is_worth_trying(test, result) and earlier:
            self._tried.add((test.suite, test.backend))
            self._device = result.properties.get("device", "")
            with suppress(UsageError):  # a worker cannot load what this process has
                self._explain(test, result, earlier, commands)
        if result.process and result.status != "skipped" and len(self._tried) < _MOST_TRIED:
            earlier.append(test)

    def _is_worth_trying(self, test: Test, result: Result) -> bool:
        if result.status != "failed" or blame_for(result.cause) is not Blame.KERNEL:
            return False
        is_new = (test.suite, test.backend) not in self._tried and len(self._tried) < _MOST_TRIED
        is_quick = result.cause != "timeout" and result.seconds < _SEARCH_SECONDS
        return is_new and is_quick and test.task == "run"

    def _explain(
        self, test: Test, result: Result, earlier: list[Test], commands: RerunCommands
    ) -> None:
        if self._last_result([test]).status != "passed":
            return
        said = "\nit passes alone in a fresh process"
        if culprits := self._culprits(test, earlier):
            names = ", ".join(each.name for each in culprits[-_MOST_NAMED:])
            if len(culprits) > _MOST_NAMED:
                names = f"{counted(len(culprits), 'test')}, of which the last are {names}"
            result.message += f"{said}, and fails after {names}"
            result.extras["rerun"] = commands.in_order([*culprits, test])
        else:
            result.message += f"{said}, and no earlier test makes it fail again: is it flaky?"

    def _last_result(self, tests: Sequence[Test]) -> Result:
        with self._fresh_pool(self._device) as pool:
            return dict(pool.run(tests))[len(tests) - 1]

    def _culprits(self, test: Test, earlier: list[Test]) -> list[Test]:
        """Few of the earlier tests, after which it fails. Empty if it does not after all."""
        deadline = time.monotonic() + _SEARCH_SECONDS

        def fails_after(tests: list[Test]) -> bool:
            if not tests or time.monotonic() > deadline:
                return False
            return self._last_result([*tests, test]).status == "failed"

        own = [each for each in earlier if (each.suite, each.backend) == (test.suite, test.backend)]
        groups = [own] if own == earlier else [own, earlier]
        suspects = next(filter(fails_after, groups), [])
        while len(suspects) > 1:
            middle = len(suspects) // 2
            half = next(filter(fails_after, (suspects[middle:], suspects[:middle])), None)
            if half is None:
                break
            suspects = half
        return list(suspects)
