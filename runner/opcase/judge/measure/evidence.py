"""Gathering the facts about one output, in stages that cost more and more reference runs."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opcase.arrays.dtypes import PARTS, Array, spread_sample, widened
from opcase.arrays.grid import Grid, narrow_type_among
from opcase.judge import terms
from opcase.judge.measure import as_written, fan_in, probes
from opcase.judge.measure.lossy import loses_precision
from opcase.judge.measure.oracle import Oracle, Tensors, as_wide, largest_finite
from opcase.judge.standard import Tolerance
from opcase.judge.terms import FLOAT32, FLOAT64, Each, Facts

# Enough elements to find a typical size, and to see whether they have low bits.
_SAMPLE = 1 << 16
_GLIMPSE = 64
# A larger case has enough elements for one float32 run to show cancellation that they share.
_MOST_RESAMPLED = 1 << 18
# An error of the float32 reference above this share of the largest value is a jump or an overflow.
LARGEST_ROUNDING = 2.0**-10
# An element cancels if its steps move it this many times as far as its inputs do.
_CANCELLING = 16
# The term for cancellation covers a sum of up to this number squared as one step.
_GROWTH_OF_A_STEP = 16


class Stage(NamedTuple):
    """How much is measured."""

    # The typical and the largest value.
    sizes: bool = True
    # Runs with moved inputs.
    slope_runs: int = 0
    growth: bool = False
    # Runs of each of the other probes.
    formula_runs: int = 0
    # Runs with rounded intermediates, for the level stepwise.
    rounded_runs: int = 0
    # Runs with larger errors in the intermediates, which show the jumps that are within reach.
    amplified_runs: int = 0
    # Whether one run stands in for the thirty that count each element's terms.
    is_rough: bool = False

    @property
    def paired_runs(self) -> int:
        """For a probe that runs the reference twice."""
        return max(self.formula_runs // 2, 1)


GLANCE = Stage(sizes=False)
CHEAP = (GLANCE, Stage(), Stage(slope_runs=1), Stage(slope_runs=4))
COUNTED = Stage(slope_runs=4, growth=True)
BROAD = Stage(slope_runs=4, growth=True, formula_runs=4, rounded_runs=4)
FULL = Stage(slope_runs=16, growth=True, formula_runs=16, rounded_runs=16)
TIPPED = FULL._replace(amplified_runs=16)
DEEP = TIPPED._replace(rounded_runs=64)
# Only ever the ground for a failure, and only for one that leaves no doubt.
SURVEY = Stage(slope_runs=4, growth=True, formula_runs=1, rounded_runs=1, is_rough=True)
STAGES = (*CHEAP, COUNTED, BROAD, FULL)


class Evidence:
    """The expected values of one float output, and the facts about them at each stage."""

    def __init__(
        self, oracle: Oracle, name: str, dtype: str, declared: Tolerance, stored: Array | None
    ) -> None:
        self.oracle, self.name, self.declared = oracle, name, declared
        self.part, self.grid = PARTS.get(dtype, dtype), Grid.of(dtype)
        self.is_stored = stored is not None
        self.is_code = self.grid.roundoff > Grid.of("bfloat16").roundoff
        self.narrow = self._narrow_arithmetic()
        self.expected = oracle.expected[name] if stored is None else self._repaired(widened(stored))
        self.flat = as_wide(self.expected).reshape(-1)
        self._known: dict[Stage, Facts] = {}

    def _narrow_arithmetic(self) -> Grid | None:
        """No kernel computes in 8 bits: such an output comes from its inputs' type, or float32."""
        if self.is_code:
            return narrow_type_among(self.oracle.dtypes.values())
        return narrow_type_among([self.part]) or as_written.narrow_steps(self.oracle, self.name)

    def _repaired(self, stored: Array) -> Array:
        """Where whoever stored the values overflowed in float32, the true value is right too."""
        if np.isfinite(stored).all() or (single := self.oracle.single.get(self.name)) is None:
            return stored
        true = self.oracle.expected[self.name]
        overflowed = ~np.isfinite(stored) & ~np.isfinite(single) & np.isfinite(true)
        return np.where(overflowed, true, stored)

    def facts(self, stage: Stage, *, stepwise: bool = False) -> Facts:
        if stage not in self._known:
            with np.errstate(all="ignore"):
                self._known[stage] = self._gather(stage)
        facts = self._known[stage]
        if stepwise and self.narrow and stage.rounded_runs:
            return facts._replace(step_error=self._step_errors(facts, stage, self.narrow))
        return facts

    def _step_errors(self, facts: Facts, stage: Stage, narrow: Grid) -> Each:
        """The reference's error when its intermediates are rounded to a narrow type.

        Steps that cannot be traced are still rounded in a float32 run, whose error is scaled up.
        That would imitate a narrow accumulator too, so what long sums add is taken out again: all
        that they can add if there is a trace to go by, and what they usually do if there is none.
        """
        traced = self._probed(probes.rounded_step_errors, stage.rounded_runs, narrow)
        from_sums = facts.growth / math.sqrt(fan_in.LEAST_TERMS)
        if np.any(facts.step_slope):
            errors = self._probed(probes.float32_errors, stage.paired_runs) / from_sums
        else:
            errors = self._probed(probes.float32_errors, stage.rounded_runs) / np.cbrt(from_sums)
        with np.errstate(all="ignore"):
            untraced = np.minimum(narrow.roundoff / FLOAT32 * errors, self.peak)
        errors = np.maximum(np.maximum(traced, untraced), self._probed(as_written.own_errors, 1))
        if not stage.amplified_runs:
            return errors
        # An error that grows far more than its cause did is a jump, and a kernel makes few of them.
        amplified = self._probed(probes.amplified_step_errors, stage.amplified_runs, narrow)
        return np.where(amplified > 2 * probes.AMPLIFICATION * errors, amplified / 2, errors)

    def _float32_errors(self, runs: int) -> Each:
        is_small = self.oracle.elements <= _MOST_RESAMPLED
        return self._probed(probes.float32_errors, runs if is_small else 1)

    def _gather(self, stage: Stage) -> Facts:
        is_lossy = bool(stage.formula_runs) and loses_precision(self.oracle)
        step = probes.COARSE_STEP if is_lossy else probes.FINE_STEP
        facts = Facts(self.declared, self._unit(is_lossy), self.narrow)
        if stage.sizes:
            facts = facts._replace(typical=self._typical)
        if stage.slope_runs or self.declared.absolute_threshold:
            facts = facts._replace(peak=self.peak)
        if stage.slope_runs:
            facts = facts._replace(slope=self._probed(probes.input_slopes, stage.slope_runs, step))
        if stage.is_rough:
            facts = facts._replace(growth=fan_in.rough_growth(self.oracle)[self.name])
        elif stage.growth:
            facts = facts._replace(growth=fan_in.growth(self.oracle)[self.name])
        if runs := stage.formula_runs:
            facts = facts._replace(step_slope=self._probed(probes.step_slopes, runs, step))
            facts = facts._replace(step_slope=self._with_long_sums(facts, stage))
            unexplained = self._unexplained(facts, stage.paired_runs, is_lossy)
            facts = facts._replace(unexplained=unexplained, jump=self._jumps(facts, runs))
        return facts

    def _with_long_sums(self, facts: Facts, stage: Stage) -> Each:
        """Two long sums may cancel whatever the inputs are, so that no slope shows their errors.

        Adding in order errs by the size of the partial sums, even where the whole sum is small.
        """
        step_slope, growth = facts.step_slope, float(np.max(facts.growth))
        if not stage.is_rough:  # an element's own count sees nothing of such sums
            growth = math.sqrt(fan_in.average_terms(self.oracle)[self.name])
        growth /= _GROWTH_OF_A_STEP
        cancels = step_slope > _CANCELLING * (np.abs(self.flat) + facts.slope)
        if growth <= 1 or not cancels.any():
            return step_slope
        usual = np.median(np.asarray(step_slope)[cancels])
        return np.where(cancels, growth * np.maximum(step_slope, usual), step_slope)

    def _probed(self, probe: Callable[..., Tensors], runs: int, *arguments: Any) -> Each:
        return probes.largest(self.oracle, probe, runs, *arguments).get(self.name, 0.0)

    def _unit(self, is_lossy: bool) -> float:
        """Stored values, and those of a lossy reference, err as much as the kernel does."""
        unit = FLOAT32
        if self.part == "float64" and not self.declared.precision and not is_lossy:
            unit = FLOAT64
        return 2 * unit if self.is_stored or is_lossy else unit

    @cached_property
    def _typical(self) -> float:
        sizes = np.abs(spread_sample(self.flat, _SAMPLE))
        sizes = sizes[(sizes > 0) & (sizes <= self.grid.largest)]
        if not sizes.size:
            # Terms that cancel exactly in the reference need not do so in a kernel.
            return self.oracle.largest_input
        ranks = [sizes.size // 10, sizes.size // 2]
        lowest_tenth, median = np.partition(sizes, ranks)[ranks].tolist()
        # Where the values span many decades, the median would leave the small half unchecked.
        return float(min(median, max(self.oracle.largest_input or median, 8 * lowest_tenth)))

    @cached_property
    def peak(self) -> float:
        return largest_finite(self.flat, self.grid.largest * (1 + FLOAT64))

    @cached_property
    def is_float32(self) -> bool:
        """Whether float32 holds the expected values exactly."""
        sample = self.flat if self.is_stored else spread_sample(self.flat, _GLIMPSE)
        with np.errstate(all="ignore"):
            return not (np.abs(sample - widened(sample, single=True)) > 0).any()

    def _explained(self, facts: Facts) -> Array:
        """The error of float32 arithmetic that the other terms account for."""
        sizes = np.abs(as_wide(self.oracle.expected[self.name])).reshape(-1)
        explained = terms.total(terms.ARITHMETIC, facts._replace(size=sizes, unit=FLOAT32))
        return np.where(sizes <= self.grid.largest, explained, np.inf)

    def _unexplained(self, facts: Facts, runs: int, is_lossy: bool) -> Array:
        """The errors of the reference in float32 that are beyond the other terms.

        Each counts for its own element. One is lent to the others only if it is cancellation,
        which a kernel may have in any element: too small for a jump, and too large for even the
        worst order of adding that element's terms.
        """
        explained = self._explained(facts)
        if is_lossy:
            own = resampled = self._probed(probes.roughness, runs)
        else:
            own, resampled = self._probed(probes.float32_errors, 1), self._float32_errors(runs)
        rounding = max(LARGEST_ROUNDING * self.peak, 16 * FLOAT32 * self._moderate_input)
        worst_order = explained * np.maximum(facts.growth / 16, 1)
        lent = max(
            float(np.where((errors > worst_order) & (errors <= rounding), errors, 0).max(initial=0))
            for errors in (own, resampled)
        )
        # Sixteen times a jump would let zeros pass, so a large error counts only once.
        counted = np.clip(np.abs(self.flat) / 64, own / 16, own)
        return np.asarray(lent + np.where(own > explained, counted, 0))

    @property
    def _moderate_input(self) -> float:
        """The size of the terms that cancelled. An outlier among the inputs says nothing of it."""
        return min(self.oracle.largest_input, 16)

    def _jumps(self, facts: Facts, runs: int) -> Each:
        """At an exact tie the op's rule decides, except between two codes that are as near."""
        near, explained = self._probed(probes.jumps, runs), self._explained(facts)
        is_jump = near > 4 * explained
        if not is_jump.any():
            return 0.0
        if not self.is_code:
            is_jump &= self._probed(probes.exact_jumps, 4) <= explained
        return np.where(is_jump, near, 0)
