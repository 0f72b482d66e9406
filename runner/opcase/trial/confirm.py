"""Calling a kernel on fresh data, to confirm that its error is systematic before failing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

import numpy as np

from opcase.arrays.dtypes import DTYPES
from opcase.arrays.neutral import Placed, is_whole, like, narrowed, repeated, to_host, widened
from opcase.arrays.resident import Resident, placed_arrays
from opcase.arrays.rng import Rng
from opcase.arrays.spec import as_stored, overlaps
from opcase.findings import Failure, Finding, Stage, failure
from opcase.judge.checker import Checker
from opcase.judge.drift import Drift, Errors, can_drift, find_drift
from opcase.judge.measure.oracle import Oracle
from opcase.judge.patterns import accuracy_named_in, as_systematic
from opcase.judge.problem import Problem
from opcase.judge.recurrence import Recurrence, are_the_same_errors, find_recurrence, may_recur
from opcase.judge.variations import Variations
from opcase.ops.accuracy import ONCE
from opcase.ops.reference import Tensors

_Found = TypeVar("_Found")
# A call of the kernel: what it is judged by, and its outputs.
_Call = tuple[Checker, Tensors]

CONFIRMING = Stage("drift", "on a call with other data, to confirm a drift")
# Each input shrinks as a whole by up to this share, which gives even a long sum other low bits,
# and each element by up to half as much again, so that alike values part. Shrinking cannot
# overflow, and keeps a domain such as [0, 1].
_SHRINKAGE = 2.0**-4
# An input of 8 bits has to shrink by more, to change at all.
_SHRINKAGE_OF_CODES = 0.4
_MOST_CALLS = 15
# The factors repeat after so many elements. A prime, so that no two rows get the same.
_PERIOD = 4093

# Gives the kernel's outputs for a problem, or None if it rejects the data.
CallAgain = Callable[[Problem], Tensors | None]


def check_drift(
    checker: Checker,
    outputs: Tensors,
    call_again: CallAgain | None,
    variations: Variations,
    note: Callable[[str, float], object] = lambda name, mean: None,
) -> None:
    """For outputs that are within their bounds. A drift that cannot be confirmed only warns.

    `note` is told each narrow output's mean error away from zero, in units of the last place.
    """
    if not (checker.standard.checks("drift") and checker.standard.checks("bound")):
        return
    fresh_call = cache(partial(_fresh_call, checker, call_again, variations))

    def fresh_calls(with_weights: bool, in_excerpt: bool = False) -> Iterator[_Call]:
        return filter(None, (fresh_call(n, with_weights, in_excerpt) for n in range(_MOST_CALLS)))

    def lean_in(errors: Errors, with_weights: bool) -> Drift | None:
        name = errors.bound.allowance.name
        return find_drift(errors, (_errors(*call, name) for call in fresh_calls(with_weights)))

    def recurrence_in(name: str, with_weights: bool) -> Recurrence | None:
        bound, fit, got = checker.bound(name), checker.fit(name), checker.placed(outputs, name)
        # An excerpt that has lent its standard error errs as the whole does, and can clear it.
        if fit.effort.lent and may_recur(bound, fit) and (excerpt := checker.problem.excerpt):
            part, rows = excerpt.of_output(bound, got)
            calls = _results(name, fresh_calls(with_weights, in_excerpt=True))
            if not find_recurrence(part, fit, rows, calls):
                return None
        return find_recurrence(bound, fit, got, _results(name, fresh_calls(with_weights)))

    def beyond_weights(find: Callable[[bool], _Found | None]) -> _Found | None:
        """What is computed from weights alone rounds the same each time, until they move as well.

        Witnesses: weights_that_are_transformed, a_scale_from_weights_alone.
        """
        found = find(False)
        if found and variations.movable_weights() and _is_right(fresh_call(0, True, False)):
            return find(True)
        return found

    floats = checker.fitted
    for name in (name for name in floats if can_drift(checker.bound(name))):
        # What is rounded once errs by no more than a drift may, so its mean is only for reports.
        fit = checker.fit(name)
        if fit.level == ONCE and not (fit.effort.is_sampled or checker.standard.reports_levels):
            continue
        errors = _errors(checker, outputs, name)
        if errors.count:
            note(name, _mean(errors))
        drift = beyond_weights(partial(lean_in, errors))
        if drift and drift.calls > 1 and variations.are_other_values_owed():
            raise failure("drift", f"{name}: {drift.describe()}", tensor=name, kind=drift.direction)
        if drift:
            checker.warn(f"{name}: {drift.describe()}; no other call could confirm it")
    for name in floats:
        if (
            recurrence := beyond_weights(partial(recurrence_in, name))
        ) and variations.are_other_values_owed():
            note(name, _mean(_errors(checker, outputs, name)))
            raise failure("drift", f"{name}: {recurrence.describe()}", tensor=name)


def explained(
    finding: Finding,
    checker: Checker,
    outputs: Tensors,
    call_again: CallAgain | None,
    variations: Variations,
) -> Finding:
    """A failure that looks like low precision, with what one more call shows of that."""
    name = finding.tensor
    if not accuracy_named_in(finding.patterns) or checker.problem.stored:
        return finding
    with suppress(Failure), np.errstate(all="ignore"):
        other = _fresh_call(checker, call_again, variations, 0, with_weights=True)
        if other and are_the_same_errors(name, _results(name, [(checker, outputs), other])):
            return finding._replace(patterns=tuple(map(as_systematic, finding.patterns)))
    return finding


def _results(name: str, calls: Iterable[_Call]) -> Iterator[tuple[Oracle, Placed]]:
    return ((checker.problem.oracle, checker.placed(outputs, name)) for checker, outputs in calls)


def _is_right(call: _Call | None) -> bool:
    if call is None:
        return False
    try:
        call[0].judge(call[1])
    except Failure:
        return False
    return True


def _mean(errors: Errors) -> float:
    return round(float(errors.means[0]), 2) + 0.0 if errors.count else 0.0  # never -0.0


def _errors(checker: Checker, outputs: Tensors, name: str) -> Errors:
    return Errors(
        checker.bound(name), checker.placed(outputs, name), checker.accepted(name, outputs)
    )


def _fresh_call(
    checker: Checker,
    call_again: CallAgain | None,
    variations: Variations,
    number: int,
    with_weights: bool,
    in_excerpt: bool = False,
) -> _Call | None:
    """None if the reference or the kernel rejects the data."""
    if call_again is None:
        return None
    if (problem := nearby_problem(variations, number, with_weights)) is None:
        return None
    own = checker.problem
    excerpt = own.excerpt.in_variant(problem, own) if in_excerpt and own.excerpt else None
    judged = excerpt.problem if excerpt else problem
    if not judged.is_valid or (outputs := call_again(problem)) is None:
        return None
    return checker.for_problem(judged), excerpt.of(outputs) if excerpt else outputs


def nearby_problem(
    variations: Variations, number: int, with_weights: bool = False
) -> Problem | None:
    """Values like the problem's own, which may have been written out and so cannot be drawn."""
    problem, floats = variations.problem, variations.movable_inputs()
    call, inputs = problem.call, dict(placed_arrays(problem.inputs))
    if not floats:
        return variations.other_data() if problem.inputs and number == 0 else None
    # Whole numbers beside other data are likely to be counts, indices or a mask.
    moved = [name for name in floats if not is_whole(inputs[name])] or floats
    for name in [*moved, *(variations.movable_weights() if with_weights else ())]:
        rng, tensor = Rng("drift", name, number), call.inputs[name]
        most = _SHRINKAGE if DTYPES[tensor.dtype].bits > 8 else _SHRINKAGE_OF_CODES
        factors = 1 - rng.uniform(0, most, ()) - rng.uniform(0, most / 2, min(tensor.size, _PERIOD))
        scaled = widened(inputs[name]) * repeated(like(factors, inputs[name]), tensor.shape)
        inputs[name] = narrowed(scaled, tensor.dtype)
        if overlaps(tensor):
            inputs[name] = as_stored(tensor, to_host(inputs[name]))
    inputs |= {name: inputs[same] for name, same in call.shared_inputs.items()}
    return problem.with_moved_inputs(Resident(inputs))
