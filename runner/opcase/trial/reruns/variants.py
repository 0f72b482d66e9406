"""Calls on other values, each of which the reference takes, and taking a failure apart."""

from collections.abc import Iterator

from opcase.findings import Failure, Stage
from opcase.judge.extremes import is_gross
from opcase.judge.problem import Problem
from opcase.judge.variations import Budget, Variant
from opcase.ops.reference import Tensors
from opcase.trial.reruns.rerun import FRESH, FirstCall, Rerun, Reruns
from opcase.trial.reruns.spot_check import Outcome, spot_check
from opcase.trial.reruns.unread import check_found_parts

# The names that --no-check takes for a kind of variant. The first stands for all of them.
KINDS = (
    *(FRESH, "signs", "large-values", "small-values", "close-rows"),
    *("low-bits", "indices", "lengths", "minus-one"),
)
_OF_ANY_SCALE = ("large-values", "small-values")
_LATER = Stage("repeat", "on a later call with the same inputs")


def _variants(first: FirstCall) -> Iterator[Rerun]:
    if not first.problem.inputs:
        return
    first.needs_spare_memory()
    is_wide, doubts = first.has_turn("variants"), first.caller.checker.doubts_precision()
    budget = Budget(first.allows, is_wide, first.is_small, first.rules.thorough, doubts)
    if first.problem.call.op.random:
        yield from _for_a_random_op(first, budget)
        return
    for variant in first.variations.variants(budget):
        try:
            _check(first, variant)
        except Failure as error:
            if error.finding.cause == "values":
                _check_still_right(first)
            raise


def _for_a_random_op(first: FirstCall, budget: Budget) -> Iterator[Rerun]:
    """One call shows no distribution, so the trial judges these, and none is taken apart."""
    other, variations = first.variations.other_data(), first.variations
    if other and other.may_stand_in_for(first.problem):
        is_fair = variations.are_other_values_owed
        yield Rerun("with other data", other, advice=_advice(first, FRESH), is_fair=is_fair)
    # Nothing could excuse an error there, so they are only for a kernel that owes all values.
    for variant in () if variations.may_refuse else variations.variants(budget):
        if variant.kind in _OF_ANY_SCALE and (problem := variant.make()):
            yield Rerun(f"with {variant.words}", problem)


def _check_still_right(first: FirstCall) -> None:
    """A variant is not to blame if the kernel has gone wrong on the first call's values too."""
    with first.caller.at(_LATER):
        if outputs := first.caller.offer(first.frame, first.problem):
            first.caller.judge(first.frame, first.problem, outputs)


def _check(first: FirstCall, variant: Variant) -> bool:
    """Raises the Failure of its simplest part that has one. Returns whether any was excused."""
    try:
        outcome = _attempt(first, variant)
    except Failure as error:
        # A part that is excused may be all that is wrong with the whole.
        if error.finding.spoils_process or not _check_parts(first, variant):
            raise
        return True
    if outcome is Outcome.RIGHT:
        return False
    return _check_parts(first, variant) or outcome is Outcome.EXCUSED


def _check_parts(first: FirstCall, variant: Variant) -> bool:
    outcomes = [_check(first, part) for part in variant.simpler()]
    return any(outcomes)


def _attempt(first: FirstCall, variant: Variant) -> Outcome:
    problem, caller = variant.make(), first.caller
    if problem is None or first.kernel.cannot_be_given(problem.call):
        return Outcome.NOT_TAKEN
    is_placed_alike = problem.call.buffers == first.problem.call.buffers
    stage = Stage(
        variant.kind, f"on the variation with {variant.words}", _advice(first, variant.kind)
    )
    with caller.at(stage):
        frame = first.frame if is_placed_alike else caller.frame(problem.call)
        checker = caller.checker.for_problem(problem, is_quiet=problem.is_extreme)
        outputs: Tensors | None = None
        may_be_rounding = problem.is_extreme
        try:
            # Data that the op itself supplies is as valid as the case's own.
            is_owed = variant.kind == FRESH and not any(variant.simpler())
            outputs = caller.offer(
                frame, problem, may_raise=first.variations.may_refuse and not is_owed
            )
            if outputs is None:
                return Outcome.NOT_TAKEN
            outcome = spot_check(checker, caller.checker, outputs)
            if outcome.is_final:
                return outcome
            may_be_rounding &= outcome is Outcome.OPEN
            caller.judge(frame, problem, outputs, checker=checker, lenient=variant.is_non_finite)
        except Failure as error:
            finding = error.finding
            if finding.cause in ("device", "crash") or _is_stale(first, variant, problem, outputs):
                raise
            if not variant.is_owed(finding):
                return Outcome.EXCUSED
            if finding.cause == "memory" or not (outputs and may_be_rounding):
                raise
            if is_gross(checker, caller.checker, outputs, finding):
                raise
            return Outcome.EXCUSED
    if variant.may_leave_unread and is_placed_alike and _gets_junk(first):
        as_first = first._replace(variations=first.variations.around(problem), outputs=outputs)
        check_found_parts(as_first, within=variant.words)
    return Outcome.RIGHT


def _gets_junk(first: FirstCall) -> bool:
    return first.is_small and first.allows("unread") and not first.problem.call.op.unread


def _is_stale(
    first: FirstCall, variant: Variant, problem: Problem, outputs: Tensors | None
) -> bool:
    """An answer that the first call gave is wrong, whatever else the kernel may count on."""
    if outputs is None or variant.kind != FRESH or problem.is_extreme:
        return False
    return not first.problem.differing(first.outputs, outputs)


def _advice(first: FirstCall, kind: str) -> str:
    return first.kernel.how_to_decline(kind) if kind != FRESH or first.kernel.is_undeclared else ""


RERUNS: Reruns = {FRESH: _variants}
