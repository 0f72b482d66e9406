"""Searching for cases that a kernel fails, and saving each distinct failure, shrunk."""

import itertools
import math
import os
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opcase import schema
from opcase.case.recipe import Recipe, recipe_of
from opcase.commands.search.shrink import Workbench
from opcase.commands.search.shrinker import kind_of, rerun_of
from opcase.errors import CaseError, Skip, UsageError, counted
from opcase.generate.catalogue import Catalogue
from opcase.generate.choices import by_turns
from opcase.generate.draws import Draws
from opcase.generate.vetting import Unsuitable
from opcase.ops.declare import find_op
from opcase.ops.kernel import Kernel
from opcase.records import Result, Test
from opcase.report.text import headline, indented, safe
from opcase.session.own_kernels import check_user_has_no_kernels
from opcase.session.plugins import usable_kernel

# One draw in this many is a derived test, which is larger and slower than the others.
_DERIVED_EVERY = 8


@dataclass(frozen=True)
class Budget:
    """How long to search, and from which seed."""

    seed: int
    seconds: float
    count: int | None
    most_failures: int
    shrink_seconds: float


def fuzz(bench: Workbench, op_name: str, budget: Budget, folder: Path) -> int:
    """Returns the exit status."""
    session, op, kernels = bench.session, find_op(op_name), []
    for backend in session.backends:
        try:
            kernel = usable_kernel(op, backend, bench.options)
        except Skip as skip:
            print(safe(str(skip)))
        else:
            kernels += [kernel] if session.kernel_to_test(op, backend) else []
    session.check_choice(kernels)
    if session.falls_back and kernels:
        check_user_has_no_kernels((), looks_below=not os.path.isdir("cases"))
    statuses = {_fuzz_kernel(bench, kernel, budget, folder) for kernel in kernels}
    return next((status for status in (1, 0) if status in statuses), 5)


def _fuzz_kernel(bench: Workbench, kernel: Kernel, budget: Budget, folder: Path) -> int:
    print(f"fuzzing {kernel.op.name}/{kernel.backend} with --seed {budget.seed}", flush=True)
    found: dict[tuple[str, ...], tuple[Recipe | None, Test, Result]] = {}
    counts: Counter[str] = Counter()
    deadline, skip_reasons = math.inf, Counter[str]()
    for recipe, test in _tests(bench, kernel, budget):
        if time.monotonic() > deadline or len(found) >= budget.most_failures:
            break
        result = bench.executor.run_one(test)
        deadline = min(deadline, time.monotonic() + budget.seconds)  # imports are not searching
        counts["invalid" if result.cause == "case" else result.status] += 1
        if result.status == "skipped":
            skip_reasons[result.message] += 1
        if result.status != "failed" or result.cause == "case":
            continue
        if (kind := _kind(result)) not in found:
            print(f"  failure {len(found) + 1}: {headline(result)}", flush=True)
        # A failure of the first call is easier to read than one of a rerun.
        if kind not in found or (rerun_of(found[kind][2]) and not rerun_of(result)):
            found[kind] = (recipe, test, result)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    print(f"{counted(counts.total(), 'case')} ({tally}); {counted(len(found), 'distinct failure')}")
    if counts["skipped"] > counts["passed"]:
        print(safe(f"  most were skipped: {skip_reasons.most_common(1)[0][0]}"))
    for recipe, test, result in found.values():
        try:
            stated = _fully_stated(recipe) if recipe else bench.recipe_for(test)
            bench.shrink(stated, result, budget.shrink_seconds, folder)
        except (UsageError, CaseError) as error:
            print(safe(f"{error}\n{indented(result.message)}"))
    if found:
        return 1
    return 0 if counts["passed"] else 5


def _fully_stated(drawn: Recipe) -> Recipe:
    """A draw leaves some sizes to their defaults, and those must shrink too."""
    plan = drawn.valid_plan
    verdict = schema.node_class()()
    if drawn.verdict is not None:
        verdict.CopyFrom(drawn.verdict)
    return recipe_of(plan, {}, verdict, keep_values=False).fixing(plan, drawn.given(plan))


def _tests(
    bench: Workbench, kernel: Kernel, budget: Budget
) -> Iterator[tuple[Recipe | None, Test]]:
    """A kernel that promises guards meets them first."""
    if kernel.guards:
        guard_tests, _ = bench.executor.list_tests([kernel.op.name], "guard")
        yield from ((None, test) for test in guard_tests if test.backend == kernel.backend)
    draws = Draws(kernel.op, kernel, budget.seed, bench.options)
    derived = _derived_recipes(bench, kernel, budget.seed)
    for attempt in itertools.count() if budget.count is None else range(budget.count):
        recipe = next(derived, None) if attempt % _DERIVED_EVERY == _DERIVED_EVERY - 1 else None
        recipe = recipe or draws.draw()
        if recipe.plan and not recipe.plan.fault:
            yield recipe, recipe.test(recipe.plan, kernel.backend)._replace(case=f"draw{attempt}")
        elif attempt == 0:
            raise UsageError(f"{kernel.op.name} has no valid default call; give the op `defaults`")


def _derived_recipes(bench: Workbench, kernel: Kernel, seed: int) -> Iterator[Recipe]:
    """The tests of --thorough on other data, in a random order that takes their kinds by turns."""
    chance = random.Random(f"{seed} derived")
    with suppress(Unsuitable):
        catalogue = Catalogue(kernel, bench.options)
        families = [chance.sample(list(each.values()), len(each)) for each in catalogue.families]
        for variation in by_turns(families):
            with suppress(Unsuitable):
                yield catalogue.recipe(variation, chance.randrange(1, 1 << 31))


def _kind(result: Result) -> tuple[str, ...]:
    """Failures are alike if they have one cause and concern one tensor."""
    return (*kind_of(result), result.finding.tensor if result.finding else "")
