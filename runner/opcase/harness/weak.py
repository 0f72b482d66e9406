"""Whether a case could hardly fail. A sweep is weak only if none of its points is strong."""

import itertools
from pathlib import Path

from opcase.case.plan import make_plan
from opcase.case.sweep import Sweep
from opcase.engine.checker import Checker
from opcase.engine.subject import Subject
from opcase.errors import CaseError
from opcase.harness.session import Session
from opcase.judge.weakness import is_edge, weaknesses
from opcase.ops.dtypes import INTEGERS
from opcase.records import Test

_MOST_LISTED, _MOST_TRIED = 4096, 24


def weak_points(session: Session, test: Test, checker: Checker) -> list[str]:
    subject, key = checker.subject, (test.file, test.variant)
    if nothing_compared(checker):
        return ["nothing was compared; remove `threshold_use: 0`, or give criteria"]
    if test.content is None and session.notes.get(key):
        return []
    reasons = reasons_of(subject)
    sweep = session.cases.sweep(test)
    if sweep.axes and reasons == []:
        session.notes[key] = True
    elif sweep.axes and reasons:
        if key not in session.notes:
            session.notes[key] = _has_strong_point(sweep, subject, Path(test.file).parent)
        return [] if session.notes[key] else reasons
    return reasons or []


def nothing_compared(checker: Checker) -> bool:
    subject, outputs = checker.subject, checker.subject.plan.outputs
    bounded = subject.options.checks("bound")
    return any(tensor.size for tensor in outputs.values()) and not any(
        bounded or checker.criteria(name) or outputs[name].dtype in INTEGERS
        for name in subject.compared
    )


def reasons_of(subject: Subject) -> list[str] | None:
    """None for an edge point, which is neither weak nor strong."""
    expected = subject.expected()
    if is_edge(subject.inputs, expected):
        return None
    dtypes = {name: tensor.dtype for name, tensor in subject.plan.outputs.items()}
    return weaknesses(subject.inputs, expected, dtypes)


def spread_points(sweep: Sweep, most: int) -> list[int]:
    """Points from all over a sweep, the last and so usually the largest first."""
    points = list(itertools.islice(sweep.points(), _MOST_LISTED))[::-1]
    return points[:: -(-len(points) // most) | 1]


def _has_strong_point(sweep: Sweep, like: Subject, folder: Path) -> bool:
    for point in spread_points(sweep, _MOST_TRIED):
        try:
            plan = make_plan(sweep.draft(point))
            affordable = plan.elements <= max(
                like.plan.elements, like.options.limits.rerun_elements
            )
            if (
                affordable
                and not plan.fault
                and reasons_of(Subject(plan, folder, like.options)) == []
            ):
                return True
        except CaseError:
            continue
    return False
