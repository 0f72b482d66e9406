"""Judging a large variant on its excerpt, so that the reference need not run on all of it."""

import math
from enum import Enum, auto

from opcase.arrays import neutral
from opcase.arrays.resident import placed_arrays
from opcase.findings import Failure
from opcase.judge.checker import Checker
from opcase.judge.extremes import is_gross
from opcase.ops.reference import Tensors


class Outcome(Enum):
    """Of a variant."""

    RIGHT = auto()
    # The reference or the kernel does not take it.
    NOT_TAKEN = auto()
    # The kernel is wrong, and is not to blame.
    EXCUSED = auto()
    # The whole is still to be judged. A miss there may be rounding, unless the excerpt's was gross.
    OPEN = auto()
    GROSS_IN_EXCERPT = auto()

    @property
    def is_final(self) -> bool:
        return self not in (Outcome.OPEN, Outcome.GROSS_IN_EXCERPT)


def spot_check(checker: Checker, own: Checker, outputs: Tensors) -> Outcome:
    """`checker` is a variant's, and `own` that of the call that was varied. It never fails."""
    problem, outcome = checker.problem, Outcome.OPEN
    if not (problem.sibling and (excerpt := problem.excerpt)):
        return outcome
    if not own.standard.thorough:
        part, rows = checker.for_excerpt(excerpt), excerpt.of(outputs)
        try:
            part.judge(rows)
        except Failure as error:
            if problem.is_extreme and not is_gross(part, own, rows, error.finding):
                return Outcome.EXCUSED
            if problem.is_valid and excerpt.agrees_with(problem.oracle.exact):
                outcome = Outcome.GROSS_IN_EXCERPT
        else:
            floats = (x for n, x in placed_arrays(outputs).items() if not checker.is_exact(n))
            if all(neutral.peak(values) < math.inf for values in floats):
                return Outcome.RIGHT
    # So far, the reference may have been shown only the excerpt.
    return outcome if problem.may_stand_in_for(own.problem) else Outcome.NOT_TAKEN
