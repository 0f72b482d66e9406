"""Whether the errors of a float output are those of honest rounding.

Each element's error is divided by its standard error (allowance.py). The largest of those ratios
and their root mean square must both be small.

An output of 16 bits is held to one of three levels of rounding:

    once      the wide result, rounded once: some value within the float32 bound rounds to it
    fused     a few roundings on the way, of the result and of operands
    stepwise  every intermediate of the reference may be rounded

An output of 8 bits or fewer is always the rounding of some value within the bound of the wider
arithmetic behind it, and the levels apply to that arithmetic.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import Array
from opcase.arrays.neutral import Placed, clipped, namespace, to_host
from opcase.judge.allowance import Allowance, Effort
from opcase.judge.measure.oracle import Oracle
from opcase.judge.overflow import Overflow
from opcase.judge.standard import Tolerance
from opcase.ops.accuracy import ONCE

# The limits in standard errors, on the worst element and on the root mean square. The first is far
# out because a standard error from four runs is itself unsure, and an output has millions.
MOST_WORST = 12
MOST_RMS = 1.5
# Where few roundings decide a whole output, as in a loss or one row of a norm, the root mean square
# is chance too. Its limit grows by this many times its spread. Witness: one_rounded_row_sum.
_CHANCES = 3
# In float32 it grows by more, since a library's function may be far worse at one argument than at
# most. Witness: xlas_lgamma.
_CHANCES_IF_WIDE = 12
# That spread, for a single normal error.
_CHANCE_OF_ONE = 0.75
# The runs that give standard errors worth trusting.
RUNS = 4
# If a sixteenth of the elements are this many standard errors out, more runs cannot help.
_FAR_OUT = 100
# On values that opcase has made extreme, only this many times the honest error counts.
GROSS = 4
# So many elements that are not the nearest value are enough to rule out `once`.
_FEW_DOUBTFUL = 1 << 16
_LEAST_MISS = math.nextafter(1, 2)

# Gives a mask of the elements that the op calls right whatever the bound says.
Accepted = Callable[[], Array]


class Fit(NamedTuple):
    """How an output fits the bound, at one level and with one effort."""

    level: str = ONCE
    effort: Effort = Effort()
    # In standard errors: the worst element, the root mean square, and the limit on that.
    worst: float = 0.0
    rms: float = 0.0
    most_rms: float = MOST_RMS
    chance: float = 0.0
    is_far_out: bool = False

    @property
    def margin(self) -> float:
        """The share of the nearer limit that is used. Above 1 is a failure."""
        return max(self.worst / MOST_WORST, self.rms / self.most_rms)

    @property
    def passes(self) -> bool:
        return self.margin <= 1

    @property
    def has_only_outliers(self) -> bool:
        """Whether it fails by some elements, and not by its errors on the whole."""
        return self.worst > MOST_WORST and self.rms <= self.most_rms

    @property
    def is_scattered(self) -> bool:
        """Whether it fails by its errors on the whole, more than by any one of them."""
        return self.rms > self.most_rms and self.worst < 2 * MOST_WORST

    @property
    def is_near_miss(self) -> bool:
        """Whether the root mean square passes, or might if its limit were better known."""
        doubt = (0.1 + 8 * self.chance) * (RUNS / max(self.effort.runs, RUNS)) ** 2
        return self.rms <= self.most_rms * (1 + doubt) and not self.is_far_out


class Bound:
    """The bound of one float output of one call."""

    def __init__(
        self, oracle: Oracle, name: str, dtype: str, tolerance: Tolerance, stored: Array | None
    ) -> None:
        self.allowance = allowance = Allowance(oracle, name, dtype, tolerance, stored)
        self._declared, self._grid = tolerance, allowance.grid
        self._sizes, self._flat = allowance.sizes, allowance.sizes.flat
        self.overflow = Overflow(oracle, name, allowance.part, allowance.is_stored)
        # Whether the output is narrower than float32, so that its own rounding matters.
        self.has_levels = allowance.is_narrow and not tolerance.is_plain

    @cached_property
    def expected(self) -> Array:
        """On the host."""
        return to_host(self._flat).reshape(self._sizes.shape)

    def is_stored_narrow(self, flat: Placed) -> bool:
        """Whether a wide output has only values that the 16-bit type holds, and should not."""
        if self.allowance.is_narrow or (grid := self.allowance.narrow) is None:
            return False
        got, expected = (neutral.as_floats(neutral.sample(x, 1024)) for x in (flat, self._flat))
        is_owed = (grid.nearest(expected) != expected) & np.isfinite(expected) & (got != 0)
        return np.unique(got[is_owed]).size > 1 and bool((grid.nearest(got) == got)[is_owed].all())

    def allowed(self, fit: Fit, where: slice | Placed, deviations: float = MOST_WORST) -> Placed:
        """The largest error that some elements of the flat output may have."""
        if self._declared.is_plain:
            sizes = namespace(self._flat).abs(self._flat[where])
            return (self._declared.rtol or 0.0) * sizes + max(self._declared.atol or 0.0, 5e-324)
        with np.errstate(all="ignore"):
            standard, besides = self.allowance.at(fit.level, fit.effort, where)
            return deviations * standard + besides

    def details(
        self, got: Placed, fit: Fit, accepted: Accepted | None = None
    ) -> tuple[Placed, Placed]:
        """Each element's share of its allowance, and that allowance.

        Where the root mean square fails, the elements that stand out in it are over theirs.
        """
        flat, xp, shares, amounts = self.flattened(got), namespace(self._flat), [], []
        limit = min(4, 0.9 * fit.worst) if fit.is_scattered else MOST_WORST
        with np.errstate(all="ignore"):
            for block in neutral.blocks(self._flat):
                ratios = self._ratios(flat, fit, block, accepted)[0] / limit
                values, allowed = neutral.as_floats(flat[block]), self.allowed(fit, block, limit)
                if self._by_code(fit.level):
                    allowed = allowed + neutral.finite_or_zero(self._last_rounding(values, block))
                # A miss is told as a share of all that is allowed.
                told = clipped(xp.abs(values - self._flat[block]) / allowed, _LEAST_MISS, None)
                shares.append(xp.where((ratios > 1) & xp.isfinite(told), told, ratios))
                amounts.append(allowed)
        shape = self._sizes.shape
        return xp.concat(shares).reshape(shape), xp.concat(amounts).reshape(shape)

    def worst_with(self, flat: Placed, fit: Fit, least: Placed) -> float:
        """The worst element if no standard error is below `least`, which is broadcast."""
        xp, worst = namespace(flat), 0.0
        least = xp.broadcast_to(least, self._sizes.shape).reshape(-1)
        with np.errstate(all="ignore"):
            for block in neutral.blocks(flat):
                own, _ = self.allowance.at(fit.level, fit.effort, block)
                ratios = (
                    self._ratios(flat, fit, block, None)[0] * own / xp.maximum(own, least[block])
                )
                worst = max(worst, neutral.largest(neutral.finite_or_zero(ratios)))
        return worst

    def errors(self, got: Placed, where: Placed) -> Placed:
        """Of the elements of a mask."""
        with np.errstate(all="ignore"):
            return self._errors_in(self.flattened(got), where.reshape(-1))

    def unscorable(self, got: Placed, fit: Fit) -> Array:
        """Where a right value may be far from the expected one: at an overflow, or at a jump."""
        with np.errstate(all="ignore"):
            values, expected = (
                neutral.as_floats(to_host(got)).reshape(-1),
                self.expected.reshape(-1),
            )
            mask = np.isfinite(values) & np.isfinite(expected)
            mask &= np.abs(expected) > self._grid.largest
            odd = np.flatnonzero(~np.isfinite(values - expected))
            allowed = to_host(self.allowed(fit, neutral.like(odd, self._flat)))
            mask[odd] = self.overflow.excuses(values[odd], expected[odd], odd, allowed)
        if (found := self.allowance.measured(fit.level, fit.effort).jumps) is not None:
            mask |= (to_host(found) > 0) & to_host(self.details(got, fit)[0].reshape(-1) <= 1)
        return np.asarray(mask.reshape(self._sizes.shape))

    def flattened(self, got: Placed) -> Placed:
        return neutral.like(got, self._flat).reshape(-1)

    def compare(
        self,
        flat: Placed,
        level: str,
        effort: Effort,
        accepted: Accepted | None = None,
        gives_up: bool = False,
    ) -> Fit:
        """With `gives_up`, it stops at the first element that is out."""
        xp, fit = namespace(self._flat), Fit(level, effort)
        worst, squares, far_out = 0.0, 0.0, 0
        with np.errstate(all="ignore"):
            for part in self._doubtful_parts(flat, level):
                ratios, most = self._ratios(flat, fit, part, accepted)
                if most > MOST_WORST:
                    if gives_up:
                        return fit._replace(worst=most)
                    far_out += int(xp.count_nonzero(ratios > _FAR_OUT))
                    ratios = clipped(ratios, None, MOST_WORST)
                worst, squares = max(worst, most), squares + float(ratios @ ratios)
        if self._declared.is_plain or not squares:
            return fit._replace(worst=worst)
        # The zeros of a sparse output would water down the errors of the rest.
        count = max(self._sizes.nonzero, squares / MOST_WORST**2, neutral.size(flat) / 16, 1)
        rms, is_far_out = math.sqrt(squares / count), far_out >= max(16, count / 16)
        return Fit(level, effort, worst, rms, self.most_rms(fit), self._chance(fit), is_far_out)

    def _doubtful_parts(self, flat: Placed, level: str) -> Iterator[slice | Placed]:
        """Blocks of the output. At `once`, only the few elements that are not the nearest value."""
        dtype, xp = neutral.dtype_name(flat), namespace(flat)
        is_filtered = level == ONCE and self.has_levels and dtype in ("float16", "bfloat16")
        for block in neutral.blocks(self._flat):
            if not is_filtered:
                yield block
                continue
            (others,) = xp.nonzero(flat[block] != neutral.narrowed(self._flat[block], dtype))
            for some in (others[:_FEW_DOUBTFUL], others[_FEW_DOUBTFUL:]):
                if neutral.size(some):
                    yield some + block.start

    def overall_error(self, flat: Placed, fit: Fit) -> float:
        """In the standard error of the whole output, in which its small elements hardly count."""
        with np.errstate(all="ignore"):
            standard, besides = self.allowance.at(fit.level, fit.effort, slice(0, None))
            xp, standard = namespace(standard), neutral.finite_or_zero(standard)
            errors = neutral.finite_or_zero(self._errors_in(flat, slice(None)) - besides)
            errors = xp.minimum(clipped(errors, 0.0, None), MOST_WORST * standard)
            return float(xp.linalg.vector_norm(errors) / xp.linalg.vector_norm(standard))

    def most_rms(self, fit: Fit) -> float:
        return MOST_RMS * self.for_chance(fit)

    def for_chance(self, fit: Fit) -> float:
        """The factor by which a limit on the whole output grows."""
        return 1 + (_CHANCES_IF_WIDE if fit.level == ONCE else _CHANCES) * self._chance(fit)

    def _chance(self, fit: Fit) -> float:
        """With few runs, a standard error that is large by luck has been generous already."""
        if fit.effort.runs < RUNS:
            return 0.0
        of_few = _CHANCE_OF_ONE / math.sqrt(self._sizes.distinct)
        return max(self.allowance.measured(fit.level, fit.effort).chance, of_few)

    def _by_code(self, level: str) -> bool:
        return self.has_levels and (level == ONCE or self.allowance.is_code)

    def _last_rounding(self, got: Placed, where: slice | Placed) -> Placed:
        """How far from `got` the value that was rounded to it may have been."""
        expected = self._flat[where]
        reach = self._grid.reach(got, expected, truncating=bool(self._declared.truncates))
        return reach + self._grid.reach(expected, got) if self.allowance.is_stored else reach

    def _ratios(
        self, flat: Placed, fit: Fit, block: slice | Placed, accepted: Accepted | None
    ) -> tuple[Placed, float]:
        """Each element's error in standard errors, with 0 where it is excused, and the largest."""
        ratios = self._unexcused_ratios(flat, fit, block)
        if (most := neutral.largest(ratios)) <= MOST_RMS:
            return ratios, most
        xp, expected = namespace(ratios), self._flat[block]
        if accepted is not None:
            mask = accepted().reshape(-1)[block if isinstance(block, slice) else to_host(block)]
            ratios = xp.where(neutral.like(mask, ratios), 0.0, ratios)
            most = neutral.largest(ratios)
        if most < math.inf and neutral.peak(expected) <= self._grid.largest / 2:
            return ratios, most
        is_odd = ~xp.isfinite(ratios) | (xp.abs(expected) > self._grid.largest / 2)
        ratios = self._excused(ratios, is_odd, neutral.as_floats(flat[block]), fit, block)
        return ratios, neutral.largest(ratios)

    def _unexcused_ratios(self, flat: Placed, fit: Fit, block: slice | Placed) -> Placed:
        """It works in place where it can, since a check needs the most memory here."""
        if self._declared.is_plain:
            return self._errors_in(flat, block) / self.allowed(fit, block) * MOST_WORST
        deviations, besides = self.allowance.at(fit.level, fit.effort, block)
        if self._by_code(fit.level):
            besides = besides + self._last_rounding(neutral.as_floats(flat[block]), block)
        errors = self._errors_in(flat, block)
        if not isinstance(besides, float):
            errors = clipped(errors - besides, 0.0, None)
        errors /= deviations
        return errors

    def _errors_in(self, flat: Placed, where: slice | Placed) -> Placed:
        return abs(neutral.as_floats(flat[where]) - self._flat[where])

    def _excused(
        self, ratios: Placed, is_odd: Placed, got: Placed, fit: Fit, block: slice | Placed
    ) -> Placed:
        """The ratios, with the rules for NaN, infinities and the largest values applied."""
        xp, expected = namespace(ratios), self._flat[block]
        is_same = neutral.are_same_special(got, expected)
        if (jumps := self.allowance.measured(fit.level, fit.effort).jumps) is not None:
            is_same |= xp.isinf(jumps[block]) & ~xp.isnan(got)
        ratios = xp.where(is_same, 0.0, xp.where(xp.isnan(ratios), math.inf, ratios))
        (odd,) = xp.nonzero(is_odd & (ratios > 1))
        if neutral.size(odd):
            index = odd + block.start if isinstance(block, slice) else block[odd]
            found = (to_host(x) for x in (got[odd], expected[odd], index, self.allowed(fit, index)))
            ratios[odd[neutral.like(self.overflow.excuses(*found), odd)]] = 0.0
        return ratios
