"""Whether a case could hardly fail. A sweep is weak only if none of its points is strong."""

import itertools
from contextlib import suppress

from opcase.case.plan import make_plan
from opcase.case.sweep import Sweep
from opcase.errors import CaseError
from opcase.generate.problems import problem_from_case
from opcase.judge.checker import Checker
from opcase.judge.problem import Problem
from opcase.judge.weakness import is_edge, weaknesses
from opcase.options import Options
from opcase.records import Test
from opcase.session.session import Session

_MOST_LISTED = 4096
_MOST_TRIED = 24
_MOST_ELEMENTS_TRIED = 1 << 22


def weak_points(session: Session, test: Test, checker: Checker) -> list[str]:
    strong, key = session.strong_sweeps, (test.suite, test.file, test.variant)
    if checker.compares_nothing():
        return ["nothing was compared; remove `threshold_use: 0`, or give criteria"]
    if test.content is None and strong.get(key):
        return []
    reasons, sweep = reasons_of(checker.problem), session.cases.sweep(test)
    if reasons is None or not sweep.axes:
        return reasons or []
    if not reasons:
        strong[key] = True
    elif key not in strong:
        most = max(checker.problem.call.elements, _MOST_ELEMENTS_TRIED)
        strong[key] = _has_strong_point(sweep, most, session.options)
    return [] if strong[key] else reasons


def reasons_of(problem: Problem) -> list[str] | None:
    """None for an edge point, which is neither weak nor strong."""
    inputs, expected = problem.oracle.inputs, problem.placed_expected()
    if is_edge(inputs, expected):
        return None
    dtypes = {name: tensor.dtype for name, tensor in problem.call.outputs.items()}
    return weaknesses(inputs, expected, dtypes)


def spread_points(sweep: Sweep, most: int) -> list[int]:
    """Points from all over a sweep, the last and so usually the largest first."""
    points = list(itertools.islice(sweep.points(), _MOST_LISTED))[::-1]
    return points[:: -(-len(points) // most) | 1]


def _has_strong_point(sweep: Sweep, most_elements: int, options: Options) -> bool:
    for point in spread_points(sweep, _MOST_TRIED):
        with suppress(CaseError):
            plan = make_plan(sweep.draft(point))
            if plan.fault or plan.elements > most_elements:
                continue
            if reasons_of(problem_from_case(plan, options)) == []:
                return True
    return False
