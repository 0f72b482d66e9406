"""Looking for a level of rounding at which an output passes, with few runs of the reference.

Most right kernels are well inside the bound. So the runs that measure the standard errors are made
a few at a time, until the output passes or no more could help.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from opcase.arrays import neutral
from opcase.arrays.neutral import Placed
from opcase.judge.allowance import NARROW_PRODUCTS, REDUCED_PRODUCTS, Effort
from opcase.judge.bound import MOST_WORST, RUNS, Accepted, Bound, Fit
from opcase.judge.excerpts import Excerpt
from opcase.judge.loans import fit_by_excerpt
from opcase.judge.measure import own_runs
from opcase.judge.measure.lossy import loses_precision
from opcase.ops.accuracy import FUSED, ONCE, STEPWISE

# More runs, each with the worst element that they might yet explain.
_FURTHER_RUNS = ((8, 100), (16, 2 * MOST_WORST))
_FEW_PAIRS, _MOST_PAIRS = 2, 8
_ONE_RUN = Effort(runs=1)
# More runs cannot help a root mean square of this, if those so far differ by less than that share.
_SURELY_OUT, _STEADY = 4, 0.05
# With such a margin in both, evidence that has not helped an excerpt is not sought for the whole.
_PLAIN_MISS = 1.5


class Search:
    """One output of a kernel, beside its bound."""

    def __init__(self, bound: Bound, got: Placed, accepted: Accepted | None = None) -> None:
        self._bound, self._flat, self._accepted = bound, bound.flattened(got), accepted
        self._allowance = allowance = bound.allowance
        self._oracle, self._declared = allowance.oracle, allowance.declared
        # Whether an excerpt has been given all the evidence, and is far from passing even so.
        self._fails_in_excerpt = False

    def best_fit(self, quick: Iterable[Fit | None] = ()) -> Fit:
        """The first fit that passes, or else the likeliest, up to the level that is declared.

        The `quick` ones are tried first. They can save runs, and never fail an output.
        """
        if self._declared.is_plain:
            return self._compare(ONCE, Effort())
        for fit in filter(None, quick):
            if fit.passes:
                return fit
        is_likely = self._may_round_products and not self._fails_in_excerpt
        if is_likely and (fit := self._compare(NARROW_PRODUCTS, _ONE_RUN, gives_up=True)).passes:
            return fit
        fit = self._fit_up_to(self._declared.level)
        return self._beside_reference(fit) if fit.passes else fit

    def as_guessed(self, guess: Fit | None) -> Fit | None:
        """At the level and with the effort of a guess."""
        if guess is None or (guess.effort.lent and self._bound.is_stored_narrow(self._flat)):
            return None
        return self._compare(guess.level, guess.effort, gives_up=True)

    def as_in(self, excerpt: Excerpt) -> Iterator[Fit | None]:
        """With the standard error of those rows: from one run, and then from all that they need."""
        name, got = self._allowance.name, self._flat.reshape(self._allowance.sizes.shape)
        # A call's own excerpt was found by agreeing with it. A variant's has yet to.
        if excerpt.problem.sibling and not excerpt.agrees_with({name: self._oracle.exact[name]}):
            return
        part = Search(*excerpt.of_output(self._bound, got))
        sides = (self._bound, self._flat), (part._bound, part._flat)
        lent = partial(fit_by_excerpt, *sides, axis=excerpt.rows.axes[name])
        if part._may_round_products:
            first = part._compare(NARROW_PRODUCTS, _ONE_RUN)
            yield (tight := lent(first))
            if tight and tight.has_only_outliers:
                yield lent(part._compare(STEPWISE, _ONE_RUN))
            if first.passes:
                return
        fit = part.best_fit()
        self._fails_in_excerpt = fit.margin > _PLAIN_MISS
        yield lent(fit) if fit.passes else None

    def tightest_level(self, passed: Fit) -> str:
        """The tightest level that a narrow output meets, given the fit with which it passed."""
        met = FUSED if passed.level == NARROW_PRODUCTS else passed.level
        for level in (ONCE, FUSED):
            if level == met or self._fit_at(level, is_quick=True).passes:
                return level
        return met

    def looser_level(self, failed: Fit) -> str | None:
        """For an output that is held to less than any rounding: a level that it meets."""
        is_held = self._declared.level != STEPWISE or failed.level == NARROW_PRODUCTS
        if not (self._bound.has_levels and is_held):
            return None
        fit = self._fit_up_to(STEPWISE)
        return self.tightest_level(fit) if fit.passes else None

    def _compare(self, level: str, effort: Effort, gives_up: bool = False) -> Fit:
        return self._bound.compare(self._flat, level, effort, self._accepted, gives_up)

    @property
    def _may_round_products(self) -> bool:
        allowance = self._allowance
        return allowance.is_narrow and not allowance.is_code and allowance.may_follow_reference

    def _fit_up_to(self, loosest: str) -> Fit:
        fits: list[Fit] = []
        for level in self._levels(loosest, fits):
            fits.append(self._fit_at(level, is_quick=bool(fits) and level == FUSED))
            if fits[-1].passes:
                return fits[-1]
        return fits[0]

    def _levels(self, loosest: str, failed: list[Fit]) -> Iterator[str]:
        """Those at which the output may pass, the likeliest first."""
        allowance = self._allowance
        if allowance.is_narrow:
            level = loosest if allowance.narrow else ONCE
            yield level
            if level == STEPWISE and failed[0].margin < 1.5:
                yield FUSED
            return
        may_be_narrow = allowance.narrow and loosest != ONCE
        is_narrow = may_be_narrow and not self._bound.is_stored_narrow(self._flat)
        yield NARROW_PRODUCTS if is_narrow else ONCE
        if loosest == STEPWISE and self._has_narrow_steps(failed[0]):
            yield STEPWISE
        if self._oracle.reduced_products:
            yield REDUCED_PRODUCTS

    def _has_narrow_steps(self, failed: Fit) -> bool:
        """Whether the reference itself rounds to 16 bits on the way to a wide output."""
        oracle, bound, name = self._oracle, self._bound, self._allowance.name
        if not oracle.narrow_inputs or failed.is_far_out or not oracle.in_own_dtypes:
            return False
        own = bound.compare(bound.flattened(oracle.in_own_dtypes[name]), ONCE, Effort())
        return not own.passes and name in own_runs.narrow_steps(oracle)

    def _fit_at(self, level: str, is_quick: bool = False) -> Fit:
        """Adds one kind of evidence after another, until the output passes or none could help."""
        oracle = self._oracle
        fit = self._compare(level, _ONE_RUN)

        def passes_with(**more: Any) -> bool:
            nonlocal fit
            if not fit.passes and (effort := fit.effort._replace(**more)) != fit.effort:
                fit = self._compare(level, effort)
                if fit.passes and effort.own and not self._may_count_own_errors(fit):
                    fit = self._compare(level, effort._replace(own=False))
            return fit.passes

        def passes_in_four_runs_with(**more: Any) -> bool:
            if passes_with(**more) or fit.is_far_out:
                return fit.passes
            if fit.effort.runs == 1 and passes_with(runs=2):
                return True
            return not self._is_surely_out(fit) and passes_with(runs=RUNS)

        # Only every second run reaches what cannot be traced.
        if passes_with(runs=2 if oracle.notes.is_opaque else 1):
            return fit
        if is_quick and fit.rms > 2 * fit.most_rms:
            return fit
        if self._fails_in_excerpt and fit.margin > _PLAIN_MISS:
            return fit
        if fit.has_only_outliers and passes_with(places=True):
            return fit
        if any(passes_in_four_runs_with(**more) for more in ({}, {"own": True}, {"sums": True})):
            return fit
        if is_quick or (loses_precision(oracle) and passes_in_four_runs_with(is_lossy=True)):
            return fit
        if fit.has_only_outliers and passes_with(places=True):
            return fit
        for runs, most_worst in _FURTHER_RUNS:
            if fit.is_near_miss and fit.worst < most_worst and passes_with(runs=runs):
                return fit
        may_be_jumps = oracle.notes.has_thresholds and (
            math.isfinite(fit.worst) or not neutral.has_nan(self._flat)
        )
        if may_be_jumps and not passes_with(pairs=_FEW_PAIRS):
            found = self._allowance.measured(level, fit.effort).jumps
            if fit.is_near_miss or neutral.largest(found) > 0:
                passes_with(pairs=_MOST_PAIRS)
        return fit

    def _is_surely_out(self, fit: Fit) -> bool:
        """Whether the errors are so large, and two runs so alike, that two more cannot help."""
        is_steady = self._allowance.measured(fit.level, fit.effort).chance < _STEADY
        has_many = self._allowance.sizes.distinct > 1 / _STEADY**2
        return is_steady and fit.rms > _SURELY_OUT and has_many

    def _may_count_own_errors(self, fit: Fit) -> bool:
        """Not those of a run that overflows. A near miss is spared the run that shows that."""
        if self._compare(fit.level, fit.effort._replace(own=False)).margin < 2:
            return True
        return not own_runs.overflows(self._oracle, bool(self._allowance.own_type(fit.level)))

    def _beside_reference(self, passed: Fit) -> Fit:
        """A failing fit instead, if rounded steps have lost digits that the reference keeps.

        A few roundings more do no harm. One of a decay near 1, or of a sum before an exponential,
        costs many times its size. Witnesses: a_decay_in_16_bits, eager_steps.
        """
        if passed.level not in (FUSED, STEPWISE) or self._allowance.is_code:
            return passed
        if not self._allowance.follows_reference:
            return passed
        most = passed.effort._replace(runs=RUNS, own=True, sums=True)
        for effort in (_ONE_RUN, Effort(runs=1, own=True), most):
            tight = self._compare(NARROW_PRODUCTS, effort)
            if tight.rms <= tight.most_rms:
                return passed
        return tight if self._bound.overall_error(self._flat, tight) > tight.most_rms else passed
