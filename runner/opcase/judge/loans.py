"""Standard errors that are measured on one problem and lent to another, which then needs no run.

A loan can let an output pass, and never fails one.
"""

import math

from opcase.arrays.neutral import Placed
from opcase.judge.allowance import Effort
from opcase.judge.bound import MOST_WORST, Bound, Fit

# An excerpt stands for the whole if their errors differ by less than this share.
_ALIKE = 0.125
# With an element this far out, it is worth asking whether the rows in its place are steep.
_MAY_BE_STEEP = 2 / 3 * MOST_WORST


def guess_for_like_values(bound: Bound, fit: Fit, slack: float) -> Fit | None:
    """How the same call will fit on other values of the same kind, given how this one did."""
    allowance, effort, spots = bound.allowance, fit.effort, bound.allowance.sizes.spots
    is_usual = effort.is_sampled and effort == Effort(effort.runs, lent=effort.lent)
    if not fit.passes or (slack == 1 and not is_usual):
        return None
    level = fit.level if effort.is_sampled or not bound.has_levels else allowance.declared.level
    if slack == 1 and (measured := allowance.measured(level, effort).deviations) is not None:
        deviations = measured[spots]
    else:
        deviations, _ = allowance.at(level, effort, spots)
    return Fit(level, Effort(lent=slack * allowance.sizes.usual_share(deviations)))


def fit_by_excerpt(
    whole: tuple[Bound, Placed], part: tuple[Bound, Placed], fit: Fit, axis: int
) -> Fit | None:
    """With the usual standard error of an excerpt along that axis, whose own fit is given.

    The other rows must err about as much as the excerpt's do.
    Witness: rows_that_cancel_do_not_excuse_the_others.
    """
    if not (guess := guess_for_like_values(part[0], fit._replace(worst=0.0), 1)):
        return None
    own, lent = (bound.compare(flat, guess.level, guess.effort) for bound, flat in (part, whole))
    if not math.isclose(own.rms, lent.rms, rel_tol=_ALIKE):
        return None
    if not _MAY_BE_STEEP < lent.worst < math.inf:
        return lent
    # Witness: the_first_rows_of_a_causal_gradient.
    measured = part[0].allowance.measured(fit.level, fit.effort).deviations
    by_place = part[0].allowance.sizes.by_place(measured, (axis,))
    return lent._replace(worst=whole[0].worst_with(whole[1], lent, by_place))
