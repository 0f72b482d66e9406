"""Whether a miss on extreme values is the kernel's fault.

Where scores saturate or terms cancel, errors no longer add up as the bound takes them to. So such a
miss counts only if it is several times as bad as that of the reference with honest rounding.
"""

import math

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.disturbance import PRODUCTS, Disturbance, Step
from opcase.arrays.grid import Grid, narrow_type_among
from opcase.arrays.neutral import Placed, namespace
from opcase.findings import Finding
from opcase.judge.allowance import Effort
from opcase.judge.answers.free_order import with_other_ties
from opcase.judge.bound import GROSS
from opcase.judge.checker import Checker
from opcase.judge.measure import own_runs
from opcase.judge.measure.oracle import Arrays, Oracle
from opcase.judge.measure.rounded import run_rounded
from opcase.judge.measure.sizes import sizes_of
from opcase.ops.reference import Tensors

# An error under this share of the largest value, here or on the call's own data, is float32's:
# that of exp(x) - 1 near zero, or of an FFT beside an outlier. Witness: a_tanh_from_a_sigmoid.
_NEGLIGIBLE = 2.0**-21


def is_gross(checker: Checker, own: Checker, outputs: Tensors, finding: Finding) -> bool:
    """`checker` has just failed the outputs, and `own` is that of the call that was varied."""
    oracle = checker.problem.oracle
    narrow = narrow_type_among(oracle.dtypes.values())
    if _overflows_honestly(oracle, narrow) or _hides_its_ties(checker, outputs, finding):
        return False
    runs = [oracle.in_float32, oracle.in_own_dtypes]
    runs += [run_rounded(oracle, narrow, with_steps=True)] if narrow else []
    names = {each.tensor for each in (finding, *finding.others)} & {*checker.problem.compared}
    with np.errstate(all="ignore"):
        return not names or any(_stands_out(checker, own, n, outputs, runs) for n in names)


def _hides_its_ties(checker: Checker, outputs: Tensors, finding: Finding) -> bool:
    """Whether a sort may order equal values at will, and no index tells how the kernel did.

    Witness: a_filter_on_a_row_of_zeros.
    """
    problem = checker.problem
    if finding.stray_nan or any(map(checker.is_exact, problem.compared)):
        return False
    return any(with_other_ties(problem, outputs, may_round=True))


def _stands_out(
    checker: Checker, own: Checker, name: str, outputs: Tensors, runs: list[Arrays]
) -> bool:
    honest = [run[name] for run in runs if name in run]
    exact = neutral.as_floats(checker.problem.oracle.exact[name]).reshape(-1)
    if checker.is_exact(name):
        return all(neutral.agree_in_float64(exact, values) for values in honest)
    bound, fit, xp = checker.bound(name), checker.fit(name), namespace(exact)
    pairs = max(fit.effort.pairs, 2 * checker.problem.oracle.notes.has_thresholds)
    allowed = bound.allowed(fit._replace(effort=Effort(4, sums=True, pairs=pairs)), slice(0, None))
    allowed = allowed + _floor(checker, own, name)
    if accepted := checker.accepted(name, outputs):
        allowed = xp.where(neutral.like(accepted().reshape(-1), exact), math.inf, allowed)

    def worst(values: Placed) -> float:
        got = neutral.as_floats(neutral.like(values, exact)).reshape(-1)
        is_free = neutral.are_same_special(got, exact) | xp.isinf(allowed)
        most = neutral.largest(xp.where(is_free, 0.0, xp.abs(got - exact) / allowed))
        return most if most == most else math.inf

    return worst(checker.placed(outputs, name)) > GROSS * max([1.0, *map(worst, honest)])


def _floor(checker: Checker, own: Checker, name: str) -> float:
    """A declared absolute error was meant for values of the call's own size."""
    now, before = (sizes_of(each.problem.oracle, name).peak for each in (checker, own))
    declared = checker.tolerance(name)
    absolute = (declared.atol or 0.0) + declared.absolute_extra + declared.absolute_threshold
    rounding = _NEGLIGIBLE * max(now, before)
    return rounding + (absolute * now / before if before else 0.0)


class _LargeOperands(Disturbance):
    """Notices an operand of a product that tensor cores could not take."""

    def __init__(self, narrow: Grid) -> None:
        self._largest, self.is_seen = narrow.largest, False

    def operand(self, values: Placed, at: int, step: Step) -> Placed:
        if step.kind in PRODUCTS and not self.is_seen:
            self.is_seen = 2 * neutral.largest_finite(neutral.plain(values)) > self._largest
        return values


def _overflows_honestly(oracle: Oracle, narrow: Grid | None) -> bool:
    """Witnesses: an_overflow_that_the_reference_has_too, operands_that_float16_cannot_hold."""
    if own_runs.overflows(oracle, bool(oracle.in_own_dtypes)):
        return True
    if narrow is None:
        return False
    watch = _LargeOperands(narrow)
    oracle.run(oracle.copies(), disturbance=watch)
    return watch.is_seen
