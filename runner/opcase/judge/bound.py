"""Whether each element of a float output is within the error that it may have.

The allowance is a sum of terms (terms.py) whose facts come from running the reference on altered
inputs (evidence.py). Most right kernels are well inside it, so the facts are gathered in stages,
each of which can only widen the bound, and judging stops at the first stage that passes. A pass
often costs one run of the reference, and only a near miss costs them all.

An output of 16 bits is held to one of three levels of rounding:

    once      the wide result, rounded once: some value within the float32 bound rounds to it
    fused     a few roundings on the way, of the result and of operands
    stepwise  every intermediate of the reference may be rounded

An output of 8 bits or fewer is always the rounding of some value within the bound of the wider
arithmetic behind it, and the levels apply to that arithmetic.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opcase.arrays.dtypes import Array, blocks, widened
from opcase.judge import terms
from opcase.judge.measure import fan_in
from opcase.judge.measure.evidence import (
    BROAD,
    CHEAP,
    DEEP,
    FULL,
    GLANCE,
    LARGEST_ROUNDING,
    STAGES,
    SURVEY,
    TIPPED,
    Evidence,
    Stage,
)
from opcase.judge.measure.oracle import Oracle
from opcase.judge.overflow import Overflow
from opcase.judge.standard import Tolerance
from opcase.ops.accuracy import FUSED, ONCE, STEPWISE

# A narrower pass is worth a cheap stage more, to report a truer margin.
_COMFORTABLE = 0.6
_MOST_REFINED = 1 << 20
_LEAST_MISS = float(np.nextafter(1, 2))
# The last stage only repeats the probes, which cannot explain many errors that are this far out.
_HOPELESS_MARGIN = 16
_HOPELESS_COUNT = 16
# Among many elements, a few get little room by chance. More runs can give them this much more.
_UNLUCKY_MARGIN = 3
# A few elements may all be unlucky, so they share the room of this many.
_FEWEST_SCATTERED = 16
# In a larger case, only the cheap stages are spent on showing that a kernel rounds once.
_MOST_GRADED = 1 << 16
# A larger case is surveyed before it is given every stage, if the output has enough for statistics.
_MOST_UNSURVEYED = 1 << 20
_FEWEST_SURVEYED = 1 << 12
# Against one run with rounded steps, the median error of a kernel that passes is under half this.
_HOPELESS_MEDIAN = 4

# Gives a mask of the elements that the op calls right whatever the bound says.
Accepted = Callable[[], Array]


class Fit(NamedTuple):
    """How an output fits the bound."""

    # The worst error as a share of what is allowed. Above 1 is a failure.
    margin: float
    # The level and the stage at which that was measured.
    level: str
    stage: Stage
    # For an output that was refused the level stepwise: its errors over those of that level.
    scatter: float = 0.0


# For the scores of an output whose bound is switched off.
UNFITTED = Fit(0.0, FUSED, GLANCE)


class Bound:
    """The bound of one float output of one call."""

    def __init__(
        self, oracle: Oracle, name: str, dtype: str, tolerance: Tolerance, stored: Array | None
    ) -> None:
        self.evidence = evidence = Evidence(oracle, name, dtype, tolerance, stored)
        self.expected, self._flat = evidence.expected, evidence.flat
        self._oracle, self._declared, self._grid = oracle, tolerance, evidence.grid
        self._overflow = Overflow(oracle, name, evidence.part, self._flat, evidence.is_stored)
        # Whether the output is narrower than float32, so that its own rounding matters.
        self.has_levels = self._grid.roundoff > terms.FLOAT32 and not tolerance.is_plain

    def fit(self, got: Array, accepted: Accepted | None = None, loosest: str = "") -> Fit:
        """How an output fits the loosest level that is declared, or else `loosest`."""
        flat, level = got.reshape(-1), loosest or self._declared.level
        if self._declared.is_plain or self.evidence.narrow is None:
            level = ONCE
        with np.errstate(all="ignore"):
            fit = self._staged_fit(flat, level, accepted)
            if fit.margin > 1 and level == STEPWISE and fit.stage is not SURVEY:
                fit = self._stepwise_fit(flat, fit, accepted)
        if fit.margin <= 1:
            return fit
        return fit._replace(margin=float(self.details(got, fit, accepted)[0].max()))

    def _staged_fit(self, flat: Array, loosest: str, accepted: Accepted | None) -> Fit:
        """The first stage that passes, or else the last that was worth its runs."""
        level = ONCE if loosest == ONCE else FUSED
        for stage in (GLANCE,) if self._declared.is_plain else STAGES:
            fit = Fit(self._margin(flat, level, stage, accepted, stop_above=1), level, stage)
            is_refined = stage in CHEAP[:-1] and flat.size <= _MOST_REFINED
            if fit.margin <= (_COMFORTABLE if is_refined and not self._by_code(level) else 1):
                break
            if stage is BROAD and self._is_hopeless(flat, level, stage, accepted):
                break
            if stage is CHEAP[-1] and self._fails_survey(flat, loosest, accepted):
                return Fit(fit.margin, level, SURVEY)
        return fit

    def _fails_survey(self, flat: Array, level: str, accepted: Accepted | None) -> bool:
        """Whether a large output is so far out that a hundred more runs could not help it."""
        if self._oracle.elements <= _MOST_UNSURVEYED or flat.size < _FEWEST_SURVEYED:
            return False
        if self.evidence.name not in fan_in.rough_growth(self._oracle):
            return False
        if self._margin(flat, ONCE if level == ONCE else FUSED, SURVEY, accepted, 1) <= 1:
            return False
        ratios = self._ratios(flat, level, SURVEY, slice(0, None), accepted)
        has_stray_nan = (np.isnan(widened(flat)) & (ratios > 1)).any()
        if has_stray_nan or np.mean(ratios > _HOPELESS_MARGIN) >= 1 / _HOPELESS_COUNT:
            return True
        if level == STEPWISE:
            ratios = self._usual_shares(flat, SURVEY, accepted)
        return bool(ratios.size and np.median(ratios) > _HOPELESS_MEDIAN)

    def _stepwise_fit(self, flat: Array, fused: Fit, accepted: Accepted | None) -> Fit:
        """Each element must be within its allowance, and the errors on the whole far inside it."""
        for stage in (BROAD, FULL, TIPPED):
            fit = Fit(self._margin(flat, STEPWISE, stage, accepted), STEPWISE, stage)
            scatter = self._scatter(flat, stage, accepted)
            if max(fit.margin, scatter) <= 1 or self._is_hopeless(flat, STEPWISE, stage, accepted):
                break
        if scatter > 1:
            return fused._replace(scatter=scatter) if fit.margin <= 1 else fit
        if 1 < fit.margin <= _UNLUCKY_MARGIN:
            return Fit(self._margin(flat, STEPWISE, DEEP, accepted), STEPWISE, DEEP)
        return fit

    def _scatter(self, flat: Array, stage: Stage, accepted: Accepted | None) -> float:
        """The root mean square of the errors, in units of what rounding each step explains.

        The level stepwise allows a single element several times that. A whole output that uses
        such room has another cause: a narrower intermediate type, or a cheaper formula.
        """
        shares = self._usual_shares(flat, stage, accepted)
        return float(np.sqrt(np.sum(shares**2) / max(shares.size, _FEWEST_SCATTERED)))

    def _usual_shares(self, flat: Array, stage: Stage, accepted: Accepted | None) -> Array:
        whole = slice(0, None)
        allowed = self.allowed(STEPWISE, stage, whole)
        errors = self._ratios(flat, STEPWISE, stage, whole, accepted) * allowed
        facts = self.evidence.facts(stage, stepwise=True).at(whole, np.abs(self._flat))
        shares: Array = errors / terms.total(terms.USUAL_STEPWISE, facts)
        return np.asarray(shares[np.isfinite(shares)])

    def _is_hopeless(
        self, flat: Array, level: str, stage: Stage, accepted: Accepted | None
    ) -> bool:
        parts = self._blocks(flat, level, stage, accepted)
        far_out = sum(np.count_nonzero(ratios > _HOPELESS_MARGIN) for ratios in parts)
        return bool(far_out >= max(_HOPELESS_COUNT, flat.size / _HOPELESS_COUNT))

    def tightest_level(self, got: Array, fit: Fit, accepted: Accepted | None = None) -> str:
        """The tightest level that an output meets, given the fit with which it passed."""
        if fit.level != FUSED:
            return fit.level
        flat = got.reshape(-1)
        with np.errstate(all="ignore"):
            for stage in STAGES[1:-1] if self._oracle.elements <= _MOST_GRADED else CHEAP[1:]:
                if self._margin(flat, ONCE, stage, accepted, stop_above=1) <= 1:
                    return ONCE
                if self._is_hopeless(flat, ONCE, stage, accepted):
                    break
        return FUSED

    def looser_level(self, got: Array, accepted: Accepted | None = None) -> str | None:
        """For an output that misses the level that it is pinned to: one that it meets."""
        if not self.has_levels or self._declared.level == STEPWISE:
            return None
        fit = self.fit(got, accepted, STEPWISE)
        return fit.level if fit.margin <= 1 else None

    def details(
        self, got: Array, fit: Fit, accepted: Accepted | None = None
    ) -> tuple[Array, Array]:
        """Each element's share of its allowance, and the largest error that would have passed."""
        flat, whole = got.reshape(-1), slice(0, None)
        with np.errstate(all="ignore"):
            ratios = self._ratios(flat, fit.level, fit.stage, whole, accepted)
            allowed = self.allowed(fit.level, fit.stage, whole)
            if self._by_code(fit.level):
                # A miss is told as a share of all that is allowed, the last rounding included.
                reach = np.nan_to_num(self._last_rounding(widened(flat), whole))
                is_miss = (ratios > 1) & np.isfinite(ratios)
                told = np.maximum((ratios * allowed + reach) / (allowed + reach), _LEAST_MISS)
                ratios, allowed = np.where(is_miss, told, ratios), allowed + reach
        return ratios.reshape(got.shape), allowed.reshape(got.shape)

    def unscorable(self, got: Array, fit: Fit) -> Array:
        """Where a right value may be far from the expected one: at an overflow, or at a jump."""
        with np.errstate(all="ignore"):
            values, sizes = widened(got).reshape(-1), np.abs(self._flat)
            mask = np.isfinite(values) & np.isfinite(sizes) & (sizes > self._grid.largest)
            odd = np.flatnonzero(~np.isfinite(values - self._flat))
            allowed = self.allowed(fit.level, fit.stage, odd)
            mask[odd] = self._overflow.excuses(values[odd], odd, allowed)
            if fit.stage.formula_runs:
                facts = self.evidence.facts(fit.stage)
                room = terms.jump(facts) + terms.unseen_cancellation(facts)
                has_jump = room > np.min(room) + LARGEST_ROUNDING * self.evidence.peak
                mask |= has_jump & (self.details(got, fit)[0].reshape(-1) <= 1)
        return np.asarray(mask.reshape(got.shape))

    def allowed(self, level: str, stage: Stage, where: slice | Array) -> Array:
        """The sum of the terms, for some elements of the flat output."""
        sizes, declared = np.abs(self._flat[where]), self._declared
        if declared.is_plain:
            return np.asarray((declared.rtol or 0.0) * sizes + max(declared.atol or 0.0, 5e-324))
        facts = self.evidence.facts(stage, stepwise=level == STEPWISE).at(where, sizes)
        allowed = terms.total(terms.TERMS[level], facts)
        if self.evidence.is_stored and self.evidence.part == "float64" and self.evidence.is_float32:
            allowed += terms.FLOAT32 * sizes
        return allowed

    def _by_code(self, level: str) -> bool:
        return self.has_levels and (level == ONCE or self.evidence.is_code)

    def _last_rounding(self, got: Array, where: slice) -> Array:
        """How far from `got` the value that was rounded to it may have been."""
        expected = self._flat[where]
        reach = self._grid.reach(got, expected, truncating=bool(self._declared.truncates))
        if self.evidence.is_stored:
            reach += self._grid.reach(expected, got)
        return reach

    def _margin(
        self,
        flat: Array,
        level: str,
        stage: Stage,
        accepted: Accepted | None,
        stop_above: float = np.inf,
    ) -> float:
        worst = 0.0
        for ratios in self._blocks(flat, level, stage, accepted):
            worst = max(worst, float(ratios.max()))
            if worst > stop_above:
                break
        return worst

    def _blocks(
        self, flat: Array, level: str, stage: Stage, accepted: Accepted | None
    ) -> Iterator[Array]:
        return (self._ratios(flat, level, stage, block, accepted) for block in blocks(flat.size))

    def _ratios(
        self, flat: Array, level: str, stage: Stage, block: slice, accepted: Accepted | None
    ) -> Array:
        """Each element's error as a share of its allowance; 0 where it is excused."""
        got, allowed = widened(flat[block]), self.allowed(level, stage, block)
        ratios: Array = np.abs(got - self._flat[block])
        if self._by_code(level):
            ratios = np.maximum(ratios - self._last_rounding(got, block), 0)
        ratios /= allowed
        if ratios.max(initial=0) <= 1:
            return ratios
        if accepted is not None:
            ratios[accepted().reshape(-1)[block]] = 0
        too_large = ~(np.abs(self._flat[block]) + allowed <= self._grid.largest)
        odd = np.flatnonzero(~np.isfinite(ratios) | too_large & (ratios > 1))
        if odd.size:
            excused = self._overflow.excuses(got[odd], odd + block.start, allowed[odd])
            ratios[odd] = np.where(excused, 0, np.fmin(ratios[odd], np.inf))
        return ratios
