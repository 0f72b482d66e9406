"""From a failing test to a small case file that fails in a fresh process."""

import hashlib
import itertools
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opcase import schema
from opcase.case.plan import Plan
from opcase.case.recipe import Recipe, recipe_of
from opcase.case.tensors import make_inputs
from opcase.case.writer import text_of
from opcase.commands.rerun_lines import RerunCommands
from opcase.commands.search.lessons import lessons_of
from opcase.commands.search.shrinker import OutOfTime, Shrinker, fails_alike
from opcase.errors import CaseError, UsageError, counted
from opcase.files import SUFFIXES
from opcase.findings import Blame, blame_for
from opcase.generate import refusals
from opcase.judge.checker import Checker
from opcase.ops.declare import op_of_suite
from opcase.options import Options
from opcase.records import Result, Test
from opcase.report.text import headline, indented, safe
from opcase.schedule.executor import Executor, Schedule, start
from opcase.session import queries
from opcase.session.plugins import usable_kernel
from opcase.session.session import Session
from opcase.session.tasks.derived import as_case
from opcase.writing import CASE, case_kind, write_bytes

DEFAULT_FOLDER = "shrunk"
DEFAULT_SECONDS = 25.0
# How often a failure is repeated before it is shrunk.
_REPEATS = 4
# These causes cost a worker each time.
_FEWER_REPEATS = {"timeout": 0, "crash": 2}
# The part of the budget by whose end the repeats must be over.
_CONFIRMING_SHARE = 0.2
# And that for the search. The rest is for finding what the failure needs.
_SEARCH_SHARE = 0.75


class Workbench:
    """Makes candidates in this process, and runs them where a crash does no harm."""

    def __init__(self, options: Options, schedule: Schedule) -> None:
        self.options = replace(options, fail_on_weak=False, fail_on_skip=False, dump="")
        self.schedule = replace(schedule, jobs=1, scheduler="")
        self.executor: Executor = start(self.options, self.schedule)
        self.executor.ask(queries.backends)  # a plugin that crashes on import does so over there
        self.session = Session(self.options)

    def close(self) -> None:
        self.executor.close()

    def in_fresh_process(self, test: Test) -> Result:
        self.executor.close()
        self.executor = start(self.options, self.schedule)
        return self.executor.run_one(test)

    def shrink_test(self, test: Test, seconds: float, target: Path, force: bool = False) -> None:
        """The budget starts once the test has failed, however long that takes."""
        first = self.executor.run_one(test)
        if first.status == "skipped" or not _is_shrinkable(first.cause):
            raise UsageError(f"{test.name} has no kernel failure to shrink: {first.message}")
        started = time.monotonic()
        failure = self._confirmed_failure(test, first, seconds * _CONFIRMING_SHARE)
        recipe = self.recipe_for(test)
        self.shrink(recipe, failure, seconds, target, force, spent=time.monotonic() - started)

    def _confirmed_failure(self, test: Test, first: Result, seconds: float) -> Result:
        """A slow test is repeated less. What it shrinks to must still fail in a fresh process."""
        repeats = _FEWER_REPEATS.get(first.cause, _REPEATS)
        repeats = min(repeats, int(seconds / max(first.seconds, 1e-3)))
        results = [first, *(self.executor.run_one(test) for _ in range(repeats))]
        failures = [result for result in results if result.status == "failed"]
        if not failures:
            raise UsageError(f"{test.name} passes, so there is nothing to shrink")
        # State that a kernel keeps is not chance: it does the same in every fresh process.
        if len(failures) < len(results) and any(
            self.in_fresh_process(test).status != "failed" for _ in range(3)
        ):
            raise UsageError(
                f"{test.name} is flaky: it failed {len(failures)} of {len(results)} runs, "
                "so it cannot be shrunk"
            )
        return failures[0]

    def recipe_for(self, test: Test) -> Recipe:
        session, verdict, criteria = self.session, schema.node_class()(), None
        if test.is_derived:
            test = as_case(session, test)
        if test.task == "guard":
            kernel = usable_kernel(op_of_suite(test.suite), test.backend, self.options)
            plan = refusals.guard_plans(kernel)[test.detail]
            inputs = make_inputs(plan, self.options)
        else:
            plan, inputs = session.plan(test), dict(session.problem(test).inputs)
            settings = session.configured.settings(test, plan)
            checker = Checker(session.problem(test), session.rules(settings))
            criteria = {name: checker.criteria(name) for name in checker.problem.criteria}
            settings.restate_accuracy(verdict)
        is_guard = test.task == "guard" or plan.draft.mutation is not None
        recipe = recipe_of(plan, inputs, verdict, keep_values=is_guard)
        return replace(recipe, criteria=criteria)

    def shrink(
        self,
        recipe: Recipe,
        failure: Result,
        seconds: float,
        target: Path,
        force: bool = False,
        spent: float = 0,
    ) -> None:
        """`target` is a file, or a folder in which to name one."""
        started, first = time.monotonic() - spent, recipe.plan
        if first is None:
            raise UsageError(
                f"{failure.name} cannot be restated by its symbols, so it cannot be shrunk"
            )
        shrinker = Shrinker(
            recipe, failure, lambda test: self.executor.run_one(test), self.options, _show
        )
        print(f"shrinking {failure.name} ({failure.cause}): {_sizes(first)}", flush=True)
        lessons = []
        try:
            shrinker.deadline = started + seconds * _SEARCH_SHARE
            shrinker.shrink()
        except OutOfTime:
            lessons.append(
                f"stopped by the time budget of {seconds:g} s; a smaller case may fail too"
            )
        shrinker.deadline = started + seconds
        with suppress(OutOfTime):
            # In this order, as a neighbouring case may pass on zeros for no reason but the zeros.
            lessons.extend(lessons_of(shrinker))
            shrinker.simplify_values()
        steps_back, best, result = self._reproducible(shrinker.history, failure)
        if steps_back:
            lessons = ["smaller cases fail only after other calls"]
        path = self._write(best, result, lessons, target, force)
        before, runs = counted(first.elements, "element"), counted(shrinker.runs, "run")
        print(f"{before} became {best.valid_plan.elements} in {runs}")
        print("\n".join([*(f"  {lesson}" for lesson in lessons), indented(safe(result.message))]))
        command = RerunCommands(self.options, self.schedule.timeout).for_file(
            str(path), failure.backend
        )
        print(safe(f"wrote {path}\nrerun: {command}"), flush=True)

    def _reproducible(self, history: list[Recipe], failure: Result) -> tuple[int, Recipe, Result]:
        """How many steps back a case fails in a fresh process, that case, and its result."""
        last = len(history) - 1
        steps = sorted({min(back, last) for back in (0, 1, 2, 4, 8, last)})
        frozen = ((back, history[last - back].frozen(self.options)) for back in steps)
        # Written values change what the rerun with other data draws, so the seeds are tried last.
        for back, recipe in itertools.chain(frozen, [(last, history[0])]):
            result = self.in_fresh_process(recipe.test(recipe.valid_plan, failure.backend))
            if fails_alike(result, failure):
                return back, recipe, result
        stored = ""
        if failure.cause in ("values", "criteria"):
            stored = " or its stored outputs (see `opcase audit`)"
        raise UsageError(
            f"{failure.name} does not fail on its own against the reference: it is flaky, or "
            f"needs the calls before it{stored}"
        )

    def _write(
        self, recipe: Recipe, result: Result, lessons: list[str], target: Path, force: bool
    ) -> Path:
        comments = [f"Fails on the backend {result.backend}: {headline(result)}", *lessons]
        content = text_of(recipe.node(recipe.valid_plan), comments)
        if target.suffix in SUFFIXES:
            if target.suffix == ".pb":
                content = recipe.node(recipe.valid_plan).SerializeToString()
            write_bytes(target, content, case_kind(force))
            return target
        digest = hashlib.blake2b(content, digest_size=3).hexdigest()
        path = (
            target
            / recipe.op.name
            / f"{result.backend}_{result.cause.replace('-', '_')}_{digest}.prototxt"
        )
        if not path.exists():
            write_bytes(path, content, CASE)
        return path


def _is_shrinkable(cause: str) -> bool:
    return blame_for(cause) in (Blame.KERNEL, Blame.OP)


def _sizes(plan: Plan) -> str:
    symbols = "".join(f"{name}={plan.scope[name]}, " for name in plan.op.symbols)
    return symbols + counted(plan.elements, "element")


def _show(plan: Plan) -> None:
    print(f"  still fails with {_sizes(plan)}", file=sys.stderr, flush=True)


def shrink_failures(
    failures: Mapping[tuple[str, str, str], Test], options: Options, schedule: Schedule
) -> None:
    """After a run: one test of each op, backend and cause."""
    bench = Workbench(options, schedule)
    try:
        for (_, _, cause), test in failures.items():
            if _is_shrinkable(cause):
                try:
                    bench.shrink_test(test, DEFAULT_SECONDS, Path(DEFAULT_FOLDER))
                except (UsageError, CaseError) as error:
                    print(safe(str(error)))
    finally:
        bench.close()
