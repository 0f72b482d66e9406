"""The error that each element of an output may have, derived from the reference alone.

docs/verdict.md gives the rule and its reasons. The bound is built in stages, each of which costs
more reference runs and can only widen it, so judging stops at the first stage that passes.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcase.judge.oracle import LEAST_FAN_IN, MOST_RUNS, Oracle, largest_finite
from opcase.judge.overflow import Overflow
from opcase.ops.dtypes import PARTS, Array, float_limits, widened

_BLOCK = 1 << 15
_SINGLE = 2.0**-24
# Not 2^-53: the reference errs too, and MKL's real FFT loses two digits at some lengths.
_DOUBLE = 2.0**-49
_BFLOAT16 = 2.0**-8
_TF32_TRUNCATION = 2.0**-10
# A looser threshold widens the bound no further, or zeros would pass.
_MOST_THRESHOLD = 0.03
_COMFORTABLE, _CHEAP_STAGES, _MOST_REFINED = 0.6, 3, 1 << 20
_MOST_RESAMPLED = 1 << 18

# Gives a mask of the elements that the op calls right whatever the bound says.
Accepted = Callable[[], Array]


class Tolerance(NamedTuple):
    """What a kernel or a case declares."""

    precision: str | None = None
    rtol: float | None = None
    atol: float | None = None
    # The loosest of the case's relative criteria, and its absolute one.
    threshold: float = 0.0
    absolute_threshold: float = 0.0

    @property
    def is_plain(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def roundoff(self, dtype: str) -> float:
        """The relative error of one operation, for an op's invariants."""
        declared = (
            float_limits(self.precision.replace("tf32", "float16"))[0] if self.precision else 0
        )
        return max(float_limits(dtype)[0], declared, self.rtol or 0, self.threshold / 16)


class _Stage(NamedTuple):
    floor: bool = True
    runs: int = MOST_RUNS
    growth: bool = True
    cancellation: bool = False
    resampled: bool = False


_STAGES = (
    _Stage(floor=False, runs=0, growth=False),
    _Stage(runs=0, growth=False),
    _Stage(runs=1, growth=False),
    _Stage(runs=2, growth=False),
    _Stage(runs=4),
    _Stage(runs=8),
    _Stage(),
    _Stage(cancellation=True),
)
# In one run, the few elements that cancel may all round well by luck.
_RESAMPLED = _Stage(cancellation=True, resampled=True)


class _Terms(NamedTuple):
    """allowed = of_value * |r| + of_slope * s + of_capped_slope * min(s, cap) + constant + local"""

    of_value: float
    constant: float
    slopes: Array | None = None
    of_slope: float = 0.0
    of_capped_slope: float = 0.0
    cap: float = math.inf
    local: Array | None = None


class Bound:
    def __init__(
        self, oracle: Oracle, name: str, dtype: str, tolerance: Tolerance, stored: Array | None
    ) -> None:
        self._oracle, self._name, self._tolerance = oracle, name, tolerance
        self._part = PARTS.get(dtype, dtype)
        self._rounding, self._tiniest, self._largest = float_limits(dtype)
        self._is_stored = stored is not None
        self.expected = oracle.expected[name] if stored is None else self._repaired(widened(stored))
        self._flat = self.expected.reshape(-1)
        if self._flat.dtype.kind not in "fc" or self._flat.itemsize < 8:
            self._flat = self._flat.astype(np.float64)
        self._overflow = Overflow(oracle, name, self._part, self._flat, self._is_stored)
        self._stages: tuple[_Stage, ...] = _STAGES[:1] if tolerance.is_plain else _STAGES
        self._reached = 0
        self._known_terms: dict[_Stage, _Terms] = {}

    def _repaired(self, stored: Array) -> Array:
        """Where whoever stored the values overflowed in float32, the true value is right too."""
        if np.isfinite(stored).all() or (single := self._oracle.single.get(self._name)) is None:
            return stored
        true = self._oracle.expected[self._name]
        return np.where(
            ~np.isfinite(stored) & ~np.isfinite(single) & np.isfinite(true), true, stored
        )

    def margin(self, got: Array, accepted: Accepted | None = None) -> float:
        """The worst error as a share of what is allowed. Above 1 is a failure."""
        flat, worst = got.reshape(-1), 0.0
        with np.errstate(all="ignore"):
            for index in range(self._reached, len(self._stages)):
                self._reached = index
                terms, worst = self._terms(self._stages[index]), 0.0
                for start in range(0, flat.size, _BLOCK):
                    block = slice(start, start + _BLOCK)
                    worst = max(worst, self._ratios(flat, terms, block, accepted)[1])
                    if worst > 1 and self._reached + 1 < len(self._stages):
                        break
                # A pass that looks narrow is worth a cheap stage more, to print a truer margin.
                is_cheap = flat.size <= _MOST_REFINED and index < _CHEAP_STAGES
                if worst <= (_COMFORTABLE if is_cheap else 1):
                    break
            if worst > 1 and self._stages is _STAGES and self._is_worth_resampling(flat, accepted):
                self._stages, self._reached = (*_STAGES, _RESAMPLED), len(_STAGES)
                return self.margin(got, accepted)
        return worst

    def _is_worth_resampling(self, flat: Array, accepted: Accepted | None) -> bool:
        """Whether the most that more runs could add to the bound would pass these values."""
        if flat.size + sum(x.size for x in self._oracle.inputs.values()) > _MOST_RESAMPLED:
            return False
        terms = self._terms(_STAGES[-1])
        widest = terms._replace(constant=terms.constant + 16 * self._largest_rounding)
        return self._ratios(flat, widest, slice(None), accepted)[1] <= 1

    def details(self, got: Array, accepted: Accepted | None = None) -> tuple[Array, Array]:
        """Each element's share of its allowance, and that allowance."""
        with np.errstate(all="ignore"):
            terms, whole = self._terms(self._stages[self._reached]), slice(None)
            ratios = self._ratios(got.reshape(-1), terms, whole, accepted)[0]
            return ratios.reshape(got.shape), self._allowed(terms, whole).reshape(got.shape)

    def unscorable(self, got: Array) -> Array:
        """Where a right value may be far from the expected one: at an overflow, or at a jump."""
        with np.errstate(all="ignore"):
            values, terms = widened(got).reshape(-1), self._terms(self._stages[self._reached])
            too_large = np.abs(self._flat) > self._largest
            mask = np.isfinite(values) & np.isfinite(self._flat) & too_large
            odd = np.flatnonzero(~np.isfinite(values - self._flat))
            mask[odd] = self._overflow.excuses(values[odd], odd, self._allowed(terms, odd))
            if terms.local is not None:
                mask |= (terms.local > 0) & (self.details(got)[0].reshape(-1) <= 1)
        return np.asarray(mask.reshape(got.shape))

    def _ratios(
        self, flat: Array, terms: _Terms, block: slice, accepted: Accepted | None
    ) -> tuple[Array, float]:
        got, allowed = widened(flat[block]), self._allowed(terms, block)
        ratios = np.abs(got - self._flat[block])
        ratios /= allowed
        worst = float(ratios.max(initial=0))
        if not worst <= 1:
            if accepted is not None:
                ratios[accepted().reshape(-1)[block]] = 0
            too_large = ~(np.abs(self._flat[block]) + allowed <= self._largest)
            odd = np.flatnonzero(~np.isfinite(ratios) | too_large & (ratios > 1))
            excused = self._overflow.excuses(got[odd], odd + (block.start or 0), allowed[odd])
            ratios[odd] = np.where(excused, 0, np.fmin(ratios[odd], np.inf))
            worst = float(ratios.max(initial=0))
        return ratios, worst

    def _allowed(self, terms: _Terms, where: slice | Array) -> Array:
        allowed = np.abs(self._flat[where]).astype(np.float64, copy=False)
        allowed *= terms.of_value
        allowed += terms.constant
        if terms.local is not None:
            allowed += terms.local[where]
        if terms.slopes is not None:
            slopes = terms.slopes[where]
            allowed += terms.of_slope * slopes
            if terms.of_capped_slope:
                allowed += terms.of_capped_slope * np.minimum(slopes, terms.cap)
        return np.asarray(allowed)

    def _terms(self, stage: _Stage) -> _Terms:
        if stage not in self._known_terms:
            self._known_terms[stage] = self._derive(stage)
        return self._known_terms[stage]

    def _derive(self, stage: _Stage) -> _Terms:
        tolerance, is_double = self._tolerance, self._part == "float64"
        if tolerance.is_plain:
            return _Terms(tolerance.rtol or 0.0, max(tolerance.atol or 0.0, 5e-324))
        growth = self._oracle.growth[self._name] if stage.growth else math.sqrt(LEAST_FAN_IN)
        slopes = self._oracle.sensitivity(self._name, stage.runs) if stage.runs else None
        floor = self._floor if stage.floor else 0.0
        # Stored values err as much as the kernel.
        unit = (_DOUBLE if is_double else _SINGLE) * (2 if self._is_stored else 1)
        if tolerance.precision and is_double:
            unit = _SINGLE
        of_value = of_slope = 8 * unit * growth
        constant = 64 * unit * floor + (2.0**-1022 if unit < _SINGLE else 2.0**-126)
        capped, local = 0.0, None
        if stage.cancellation:
            anywhere, local = self._cancellation(growth, slopes, stage.resampled)
            share = min(unit / _SINGLE, 1)
            constant, local = constant + anywhere * share, None if local is None else local * share
        if self._rounding > _SINGLE:
            of_value += 2 * self._rounding
            capped += 4 * min(self._rounding, _BFLOAT16)
            constant += min(self._rounding, _BFLOAT16) * floor + self._tiniest
        if self._is_stored and is_double and self._stored_as_single:
            of_value += _SINGLE
        if tolerance.precision == "tf32":
            of_value, capped = of_value + 2 * _TF32_TRUNCATION, capped + 4 * _TF32_TRUNCATION
        elif tolerance.precision in ("float16", "bfloat16"):
            rounding, tiniest, _ = float_limits(tolerance.precision)
            of_value, capped = of_value + rounding * growth, capped + rounding * growth
            constant += rounding * growth * floor + tiniest * growth
        widening = 5 * min(tolerance.threshold, _MOST_THRESHOLD)
        constant += widening * floor
        if tolerance.absolute_threshold:
            constant += min(tolerance.absolute_threshold, self._peak / 4)
        capped += widening
        cap = self._peak if capped and slopes is not None else 0.0
        return _Terms(of_value + widening, constant, slopes, of_slope, capped, cap, local)

    @cached_property
    def _stored_as_single(self) -> bool:
        return bool(np.array_equal(self._flat, widened(self._flat, single=True), equal_nan=True))

    @cached_property
    def _floor(self) -> float:
        """A typical magnitude, below which relative error means little."""
        sizes = np.abs(self._flat[:: max(self._flat.size >> 16, 1) | 1])
        sizes = sizes[(sizes > 0) & (sizes <= self._largest)]
        largest_input = self._oracle.largest_input
        if not sizes.size:  # terms that cancel exactly in the reference need not do so in a kernel
            return largest_input if self._oracle.inputs else 0.0
        ranks = [sizes.size // 10, sizes.size // 2]
        lowest_tenth, median = np.partition(sizes, ranks)[ranks].tolist()
        # Where the values span many decades, the median would leave the small half unchecked.
        return float(min(median, max(largest_input or math.inf, 8 * lowest_tenth)))

    @cached_property
    def _peak(self) -> float:
        return largest_finite(self._flat, self._largest)

    @cached_property
    def _largest_rounding(self) -> float:
        """An error of the float32 reference that is above this is a jump or an overflow."""
        return max(self._peak / 1024, 16 * _SINGLE * min(self._oracle.largest_input, 16))

    def _cancellation(
        self, growth: float, slopes: Array | None, resampled: bool
    ) -> tuple[float, Array | None]:
        """Room for the errors of the float32 reference that the rest of the bound does not explain.

        Small ones are rounding, which a kernel may have in any element. A large one is a jump or
        an overflow, and excuses its own element alone: else it would let zeros pass everywhere.
        """
        single = self._oracle.single.get(self._name)
        if single is None:
            return 0.0, None
        true = self._oracle.expected[self._name].reshape(-1)
        errors, sizes = np.abs(single.reshape(-1) - true), np.abs(true)
        explained = 8 * _SINGLE * growth * (sizes + (0 if slopes is None else slopes))
        explained += 64 * _SINGLE * self._floor + 2.0**-126
        explained[~(sizes <= self._largest)] = np.inf
        small, others = self._largest_rounding, self._oracle.other_roundings if resampled else []
        samples = [errors, *(run[self._name].reshape(-1) for run in others if self._name in run)]
        is_large = np.isfinite(errors) & (errors > explained) & (errors > small)
        local = np.where(is_large, np.clip(sizes / 4, errors, 16 * errors), 0)
        worst = max(
            float(sample.max(initial=0, where=(sample > explained) & (sample <= small)))
            for sample in samples
        )
        return 16 * worst, local if local.any() else None
