"""Feeding a case's check with wrong outputs, to see which of them would pass."""

from collections.abc import Iterator

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, float_limits, narrowed, widened
from opcase.case.plan import make_plan
from opcase.errors import Skip
from opcase.findings import Failure, Finding, failure
from opcase.generate.problems import check_memory, expected_refusal, problem_from_case
from opcase.judge.answers.hooks import OpHooks
from opcase.judge.checker import Checker
from opcase.records import Result, Test
from opcase.session.session import Session
from opcase.session.tasks.weak import reasons_of, spread_points

_MOST_POINTS = 48
# A fault this many roundings from the right value is above the dtype's resolution.
_RESOLUTION = 32


def audit(session: Session, test: Test) -> Result:
    """A file is judged as a whole: one point that catches a fault is enough."""
    caught: set[tuple[str, str]] = set()
    missed: dict[tuple[str, str], str] = {}
    signs: list[str] | None = None
    complaints = []
    for checker in _checkers(session, test):
        problem = checker.problem
        if problem.call.op.random:
            raise Skip("a random op is judged by many calls, and no single output is wrong")
        if checker.compares_nothing():
            raise failure("weak", "weak case: nothing is compared; remove `threshold_use: 0`")
        right = {
            name: narrowed(problem.stored.get(name, values), problem.call.outputs[name].dtype)
            for name, values in problem.oracle.expected.items()
        }
        complaints += _stored_against_reference(checker)
        reasons = reasons_of(problem)
        if reasons is not None and signs != []:
            signs = reasons
        free = OpHooks(problem, 0.0).unspecified(right)
        for name, values in right.items():
            for fault, wrong in _faults(values, problem.call.outputs[name].dtype, free.get(name)):
                if (name, fault) in caught:
                    continue
                if not _passes(checker, right | {name: wrong}):
                    caught.add((name, fault))
                elif reasons is not None:
                    missed[name, fault] = _advice(checker, name)
    complaints += [f"weak case: {sign}" for sign in signs or ()]
    complaints += [
        f"weak case: {name} would pass with {fault}; {advice}"
        for (name, fault), advice in missed.items()
        if (name, fault) not in caught
    ]
    result = Result.of(test)
    result.properties["faults_caught"] = str(len(caught))
    if complaints:
        result.record(Finding("weak", "\n".join(dict.fromkeys(complaints))))
    return result


def _checkers(session: Session, test: Test) -> Iterator[Checker]:
    session.cases.sweep(test)
    for variant in session.cases.variants(test.file, test.content).section_of(test.variant).numbers:
        sweep = session.cases.sweep(test._replace(variant=variant))
        if sweep.node.HasField("expect_error"):
            continue
        for point in spread_points(sweep, _MOST_POINTS):
            plan = make_plan(sweep.draft(point))
            check_memory(plan, session.options)
            settings = session.configured.settings(test, plan)
            if not expected_refusal(plan) and settings.skip is None:
                problem = problem_from_case(plan, session.options)
                yield Checker(problem, session.rules(settings))


def _stored_against_reference(checker: Checker) -> list[str]:
    problem = checker.problem
    if not problem.stored:
        return []
    computed = problem.with_inputs(problem.inputs)
    outputs = {
        n: narrowed(x, problem.call.outputs[n].dtype) for n, x in computed.oracle.expected.items()
    }
    try:
        checker.for_problem(computed).judge({**outputs, **problem.stored})
    except Failure as error:
        return [f"the stored outputs disagree with the reference (got is what is stored):\n{error}"]
    return []


def _passes(checker: Checker, outputs: dict[str, Array]) -> bool:
    try:
        checker.judge(outputs, scores={})
    except Failure:
        return False
    return True


def _advice(checker: Checker, name: str) -> str:
    if name not in checker.problem.compared:
        return "remove its `threshold_use: 0`"
    tolerance = checker.tolerance(name)
    if tolerance.is_plain or tolerance.precision:
        return "tighten the declared rtol, atol or precision"
    if tolerance.extra_rtol or tolerance.extra_atol:
        return "tighten the declared extra_rtol or extra_atol"
    if tolerance.threshold or tolerance.absolute_threshold:
        return "tighten or remove the thresholds"
    return "add a smaller size, or data with zero mean and a narrower range"


def _faults(right: Array, dtype: str, unspecified: Array | None) -> Iterator[tuple[str, Array]]:
    """Wrong versions of an output, except those that its dtype cannot tell from the right one."""
    values = np.atleast_1d(widened(right))
    if unspecified is not None:  # no difference from NaN counts
        values = np.where(unspecified, np.nan, values)
    finite = np.isfinite(values)
    if not finite.any():
        return
    sizes = np.where(finite, np.abs(values), 0).astype(np.float64)
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    rounding, tiniest = (0.0, 0.0) if dtype in INTEGERS else float_limits(dtype)[:2]
    resolution = _RESOLUTION * (rounding * (sizes + typical) + tiniest)

    tail, one_bad = values.copy(), values.copy()
    tail[..., -max(values.shape[-1] // 32, 1) :] = 0
    at = np.unravel_index(
        int(np.argmin(np.where(finite, np.abs(sizes - typical), np.inf))), sizes.shape
    )
    if dtype == "bool":
        one_bad[at] = not one_bad[at]
    else:
        one_bad[at] = one_bad[at] + (0.1 * typical if rounding else 1)
    faults = {
        "zeros": np.zeros_like(values),
        "a constant": np.where(finite, np.median(values[finite].real.astype(np.float64)), values),
        "a dropped tail": tail,
        "swapped batch items": np.roll(values, 1, axis=0),
        "one bad element": one_bad,
    }
    if 0 < rounding < 2.0**-20 and values.dtype.kind == "f":
        fraction, exponent = np.frexp(values)
        scale = 2.0 ** (24 if dtype == "float64" else 11)
        faults["lower precision"] = np.ldexp(np.rint(fraction * scale) / scale, exponent)
    for fault, changed in faults.items():
        wrong = narrowed(changed, dtype)
        with np.errstate(all="ignore"):
            difference = np.abs(widened(wrong) * 1.0 - values)
        if (difference > resolution).any():
            yield fault, wrong.reshape(right.shape)
