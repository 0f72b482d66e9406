"""The error that each element of one output may have, from as many runs as are asked for."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.disturbance import PRODUCTS
from opcase.arrays.dtypes import PARTS, Array, widened
from opcase.arrays.grid import Grid, narrow_type_among
from opcase.arrays.neutral import Placed, clipped, namespace
from opcase.judge.declared import Facts, declared_error, declares_error, needs_slopes
from opcase.judge.measure import jumps, own_runs
from opcase.judge.measure.growth import Growth, alike_share, growth
from opcase.judge.measure.noise import FLOAT32, USUAL_ROUNDING, WIDE_ERROR, Roundings
from opcase.judge.measure.oracle import Oracle
from opcase.judge.measure.samples import Sample, float32_errors, rounding_errors, sampled
from opcase.judge.measure.sizes import Sizes
from opcase.judge.measure.weak_steps import weak_steps
from opcase.judge.standard import Tolerance
from opcase.ops.accuracy import FUSED, ONCE, STEPWISE

# Two more levels of rounding, at which the operands of products are rounded and no other step is:
# to the 16-bit type of the inputs, or to what the user's settings give the reference.
NARROW_PRODUCTS, REDUCED_PRODUCTS = "products", "reduced"

# Not 2^-53: the reference errs too, and MKL's real FFT loses two digits at some lengths.
_FLOAT64 = 2.0**-49
# With no run at all, an element has this many wide roundings of its own size and of a typical one.
# FFTs and polynomials give a small element the error of a typical one. Witness: an_fft.
_WIDE_ROUNDINGS = 7
# Hardware may flush what is below the smallest normal number. Witness: flushing_to_zero.
_FLUSHED, _FLUSHED_IN_FLOAT64 = 2.0**-126, 2.0**-1022
# The narrow roundings of the result that come on top of those in the runs, by level, and the share
# of one that a typical value adds. Witness: partial_sums_in_16_bits.
_LAST_ROUNDINGS = {NARROW_PRODUCTS: 2.0, FUSED: 2.0, STEPWISE: 1.0}
_TYPICAL_ROUNDING = 0.25
# A movement of fewer standard errors is the formula's curvature, and no jump.
_LEAST_JUMP = 3
# The factor of weak_steps.py for scores of 128, which 16 bits would already have made meaningless.
_WEAKEST_SCORE = 32
_TF32 = Grid.of("float32")._replace(roundoff=2.0**-11)


class Effort(NamedTuple):
    """How much is measured."""

    # Runs with the errors of honest rounding.
    runs: int = 0
    # The reference's own errors, in float32 or in the call's dtypes.
    own: bool = False
    # The length of the sums.
    sums: bool = False
    # Whether the reference is taken to compute in float32.
    is_lossy: bool = False
    # Pairs of runs that look for jumps.
    pairs: int = 0
    # Whether each row may err as those in the same place do.
    places: bool = False
    # Instead of any run: the relative standard error that like values, or an excerpt, have shown.
    lent: float = 0.0

    @property
    def is_sampled(self) -> bool:
        """Whether it gives standard errors from runs, of this call or of another."""
        return bool(self.runs or self.lent)


class Measured(NamedTuple):
    """What an effort has found. An array has a value for each element, and None stands for 0."""

    deviations: Placed | None = None
    jumps: Placed | None = None
    slopes: Placed | None = None
    chance: float = 0.0
    growth: Growth = Growth()


class Allowance:
    """Gives each element a standard error, and an amount by which it may be off besides."""

    def __init__(
        self, oracle: Oracle, name: str, dtype: str, declared: Tolerance, stored: Array | None
    ) -> None:
        self.oracle, self.name, self.declared = oracle, name, declared
        self.part, self.grid = PARTS.get(dtype, dtype), Grid.of(dtype)
        self.is_stored = stored is not None
        self.is_narrow = self.grid.roundoff > FLOAT32
        # No kernel computes in 8 bits: such an output comes from its inputs' type, or float32.
        self.is_code = self.grid.roundoff > Grid.of("bfloat16").roundoff
        is_own = self.is_narrow and not self.is_code
        # The 16-bit type that the kernel's intermediates may have, if any.
        self.narrow = self.grid if is_own else narrow_type_among(oracle.dtypes.values())
        expected = oracle.exact[name] if stored is None else self._repaired(widened(stored))
        self.sizes = Sizes(oracle, expected, self.grid.largest)
        self._latest: tuple[str, Effort, Measured] | None = None

    def _repaired(self, stored: Array) -> Placed:
        """Where whoever stored the values overflowed in float32, the true value is right too."""
        if (
            not np.isfinite(stored).all()
            and (single := self.oracle.single.get(self.name)) is not None
        ):
            true = self.oracle.expected[self.name]
            overflowed = ~np.isfinite(stored) & ~np.isfinite(single) & np.isfinite(true)
            stored = np.where(overflowed, true, stored)
        return self.oracle.place(stored)

    def roundings(self, level: str) -> Roundings:
        oracle = self.oracle
        if level == REDUCED_PRODUCTS:
            grid = narrow_type_among(oracle.reduced_products.values()) or _TF32
            kinds = frozenset(oracle.reduced_products)
            return Roundings(grid, frozenset(oracle.inputs), kinds, truncates=True)
        if level == ONCE:
            return Roundings()
        narrow = self.narrow or own_runs.narrow_steps(oracle).get(self.name)
        is_fused, is_stepwise = level == FUSED, level == STEPWISE
        return Roundings(
            narrow, oracle.rounded_inputs, PRODUCTS, inputs=is_fused, steps=is_stepwise
        )

    def at(
        self, level: str, effort: Effort, where: slice | Placed
    ) -> tuple[Placed, Placed | float]:
        """For some elements of the flat output: the standard error, and the other amount."""
        measured, values = self.measured(level, effort), self.sizes.flat[where]
        xp, typical = namespace(values), self.sizes.typical
        sizes = xp.abs(values)
        own = of_typical = _WIDE_ROUNDINGS * self._unit(effort)
        least = _FLUSHED_IN_FLOAT64 if own < FLOAT32 else _FLUSHED
        if self.is_narrow and self.narrow and level != ONCE:
            rounding = USUAL_ROUNDING * self.narrow.roundoff
            own += rounding * (_LAST_ROUNDINGS[level] + self.is_stored) ** 0.5
            of_typical += rounding * _TYPICAL_ROUNDING
            least += self.narrow.tiniest / 3
        deviations = own * sizes
        deviations += of_typical * typical + least
        if measured.deviations is not None:
            xp.hypot(deviations, measured.deviations[where], out=deviations)
        besides = 0.0 if measured.jumps is None else measured.jumps[where]
        if self.is_stored and self.part == "float64" and self.is_float32:
            besides = besides + FLOAT32 * sizes
        if declares_error(self.declared):
            slopes = 0.0 if measured.slopes is None else measured.slopes[where]
            peak = self.sizes.peak if self.declared.absolute_threshold else 0.0
            narrow = self.narrow if self.is_narrow and level != ONCE else None
            facts = Facts(sizes, slopes, typical, peak, measured.growth.of_a_sum, narrow)
            besides = besides + declared_error(self.declared, facts)
        return deviations, besides

    def _unit(self, effort: Effort) -> float:
        """Of the kernel's wide arithmetic. Stored values, and a lossy reference, err as much."""
        is_double = self.part == "float64" and not (self.declared.precision or effort.is_lossy)
        unit = _FLOAT64 if is_double else FLOAT32
        return 2 * unit if self.is_stored or effort.is_lossy else unit

    def measured(self, level: str, effort: Effort) -> Measured:
        if self._latest is None or self._latest[:2] != (level, effort):
            with np.errstate(all="ignore"):
                found = self._measure(level, effort) if effort.runs else Measured()
                if effort.lent:
                    found = Measured(self.sizes.scaled(effort.lent))
            self._latest = level, effort, found
        return self._latest[2]

    def _sample(self, roundings: Roundings, effort: Effort) -> Sample:
        found = sampled(self.oracle, rounding_errors, effort.runs, roundings, effort.is_lossy)
        return found.get(self.name) or Sample(self.sizes.scaled(0), 0)

    def _wide_sample(self, sums: Growth, effort: Effort) -> Sample:
        """Where the trace may miss a long sum, any step may be one."""
        oracle = self.oracle
        if effort.sums and not (oracle.notes.has_left_the_trace or effort.is_lossy):
            return self._sample(Roundings(weak_steps=bool(weak_steps(oracle).factors)), effort)
        deviations, chance = self._sample(Roundings(), effort)
        return Sample(deviations * sums.of_a_step, chance)

    def _measure(self, level: str, effort: Effort) -> Measured:
        oracle, roundings, xp = self.oracle, self.roundings(level), namespace(self.sizes.flat)
        sums = growth(oracle)[self.name] if effort.sums and self._may_grow(roundings) else Growth()
        if roundings.narrow is None:
            deviations, chance = self._wide_sample(sums, effort)
            deviations = deviations * (self._unit(effort) / FLOAT32)
        else:
            deviations, chance = self._sample(roundings, effort)
            if effort.sums and self._may_show_wide_errors(sums, roundings.narrow):
                deviations = self._with_wide_errors(deviations, sums, effort)
        has_untraced_steps = roundings.steps and oracle.notes.has_left_the_trace
        if roundings.narrow and has_untraced_steps and effort.sums:
            deviations = xp.maximum(deviations, self._untraced(roundings.narrow, sums, effort))
        if effort.places:
            deviations = self.sizes.with_places(deviations)
        found = None
        if effort.own and (own := self._own_errors(level)):
            deviations, found = xp.maximum(deviations, own.deviations), own.jumps
        if effort.pairs:
            tipped = self._jumps(roundings, effort.pairs, deviations)
            found = tipped if found is None else xp.maximum(found, tipped)
        slopes = None
        if needs_slopes(self.declared):  # twice the standard one, as a few elements have that
            slopes = self._sample(Roundings(), effort).deviations * (2 / WIDE_ERROR)
            slopes = clipped(slopes, None, self.sizes.peak)
        return Measured(deviations, found, slopes, chance, sums)

    def _with_wide_errors(self, narrow: Placed, sums: Growth, effort: Effort) -> Placed:
        """Most are far below the narrow ones, even if every step is weak, and need no more runs."""
        xp, notes = namespace(narrow), self.oracle.notes
        # Coordinates and untraced steps are first moved in the second run.
        runs = min(effort.runs, 2 if notes.has_outsiders or notes.is_opaque else 1)
        usual = self._sample(Roundings(), effort._replace(runs=runs)).deviations
        if not xp.any(usual * max(sums.of_a_step, _WEAKEST_SCORE) > narrow / 4):
            return narrow
        wide = self._wide_sample(sums, effort._replace(runs=min(effort.runs, 4)))
        return xp.hypot(narrow, wide.deviations)

    def _may_grow(self, roundings: Roundings) -> bool:
        """Whether the length of the sums could matter, even if all the inputs were in one."""
        if not (self.is_narrow and roundings.narrow) or needs_slopes(self.declared):
            return True
        longest = Growth(sum(self.oracle.sizes.values()), alike_share(self.oracle))
        return self._may_show_wide_errors(longest, roundings.narrow)

    def _may_show_wide_errors(self, sums: Growth, narrow: Grid) -> bool:
        is_long = sums.of_a_step * WIDE_ERROR > narrow.roundoff / 16
        has_wide_sums = sums.of_a_step > 1 and not self.is_narrow
        return is_long or has_wide_sums or self.oracle.notes.has_outsiders

    def _untraced(self, narrow: Grid, sums: Growth, effort: Effort) -> Placed:
        """Steps that cannot be traced are still rounded in a float32 run, which is scaled up.

        That would imitate a narrow accumulator too, so what long sums usually add is taken out.
        Witness: untraced_eager_steps.
        """
        found = sampled(self.oracle, float32_errors, effort.runs).get(self.name)
        scale = narrow.roundoff / FLOAT32 / (sums.of_a_sum / Growth().of_a_sum) ** (1 / 3)
        deviations = found.deviations * scale if found else self.sizes.scaled(0)
        return clipped(deviations, None, self.sizes.peak / 16)

    def own_type(self, level: str) -> Grid | None:
        """The type of the reference's run whose errors count at a level; None for float32."""
        oracle = self.oracle
        if self.is_narrow:
            return self.narrow if level in (STEPWISE, NARROW_PRODUCTS) else None
        dtypes = oracle.notes.kept_casts | {oracle.dtypes[name] for name in oracle.floats}
        coarsest = max(map(Grid.of, dtypes), default=self.grid)
        is_free = self.declared.level == STEPWISE and coarsest.roundoff > self.grid.roundoff
        return coarsest if is_free and oracle.in_own_dtypes else None

    def _own_errors(self, level: str) -> own_runs.OwnErrors | None:
        narrow = self.own_type(level)
        is_counted = narrow or self._unit(Effort()) >= FLOAT32
        return own_runs.own_errors(self.oracle, self.name, narrow) if is_counted else None

    def _jumps(self, roundings: Roundings, pairs: int, deviations: Placed) -> Placed:
        """Twice the largest that was seen, since a kernel may make two at once."""
        oracle, name, xp = self.oracle, self.name, namespace(deviations)
        found, least = xp.zeros_like(deviations), _LEAST_JUMP * deviations
        if self._unit(Effort()) >= FLOAT32:
            found = jumps.jumps(oracle, jumps.on_near_inputs, pairs).get(name, found)
        # Two codes that are as near are both right.
        if not (self.is_code or self.declared.has_free_ties) and xp.any(found > least):
            ties = jumps.jumps(oracle, jumps.on_touched_inputs, 2).get(name, found)
            found = xp.where(ties > least, 0.0, found)
        if roundings.narrow:
            tipped = jumps.jumps(oracle, jumps.with_tipping_steps, pairs, roundings)
            found = xp.maximum(found, 2 * tipped.get(name, found / 2))
        return xp.where(found > 2 * least, found, 0.0)

    @property
    def may_follow_reference(self) -> bool:
        """Whether the reference as written has a say in which steps are rounded."""
        return self.declared.rounding is None and self.oracle.is_as_written

    @property
    def follows_reference(self) -> bool:
        """Whether it does keep some steps wide. Finding out costs a run."""
        return self.may_follow_reference and own_runs.computes_wide(self.oracle)

    @cached_property
    def is_float32(self) -> bool:
        """Whether float32 holds the expected values exactly."""
        values = neutral.sample(self.sizes.flat, 1 << 16 if self.is_stored else 64)
        with np.errstate(all="ignore"):
            return not (np.abs(values - widened(values, single=True)) > 0).any()
