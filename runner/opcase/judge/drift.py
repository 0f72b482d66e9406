"""Systematic error: a mean that the bound of each single element is too wide to see.

Rounding to nearest averages out. Truncation, a wrong scale or eps, and a bias do not. So the signed
error of the larger half of the elements is averaged, in units of the last place (ulp): once as it
is, and once away from zero.

A right kernel can have such a mean too, in three ways, and each is allowed for:

- By chance, as when one rounded row sum moves a whole row. So a suspected drift is measured again
  on fresh data, and must stand clear of its scatter between the calls.
- Always, because it rounds a constant, or values that are all alike. The reference then does so
  too when its intermediates are rounded, so the drift of such runs is added to the limit.
- From its wide arithmetic or what it declares. Those terms of the bound are added to the limit.

tests/judge/test_drift.py has a right kernel for each, and faults that only this check catches.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcase.arrays.dtypes import Array, sampling_step
from opcase.arrays.grid import Grid
from opcase.arrays.neutral import as_floats, is_complex, like, sample, size, to_host
from opcase.judge.allowance import Effort
from opcase.judge.bound import Accepted, Bound, Fit
from opcase.judge.measure.noise import CONSTANT_FORMS
from opcase.judge.measure.oracle import Arrays
from opcase.judge.measure.rounded import run_rounded
from opcase.ops.accuracy import ONCE

# Right kernels that round their intermediates stay under 0.13 ulp, and truncation gives 0.5.
_LIMIT = 0.2
_TRUNCATION = 0.5
# Where the values lie just under a code, as those of a saturating function do, it gives more.
_TRUNCATED = 1.0
# An element that cancels is off by many ulp, and must not outvote the others.
_CLIP = 4.0
# With fewer different values, as in a loss, a few roundings can fall the same way on every call.
_FEWEST = 8
_LIMIT_OF_FEW = 1.2
# A mean of more elements is no better.
_MOST = 1 << 12
# The standard errors by which a drift must pass the limit: in one call, to be suspected, and over
# all calls, to count. Once enough calls and values agree far better than that, no more are made.
_SUSPECT = 2
_SURE = 4
_BEYOND_DOUBT = 10
_FEWEST_CALLS = 4
_FEWEST_VALUES = 256

# The directions of the two means: where a positive one points, and where a negative one does.
_DIRECTIONS = (("away from zero", "toward zero"), ("upward", "downward"))


class Drift(NamedTuple):
    """A systematic error that rounding does not explain."""

    ulps: float
    direction: str
    # The same as a share of the values, and the ulp that rounding could explain.
    relative: float
    allowed: float
    elements: int
    # The calls that showed it. A single one leaves it unconfirmed.
    calls: int

    @property
    def is_like_truncation(self) -> bool:
        return self.direction == "toward zero" and abs(self.ulps - _TRUNCATION) < 0.1

    def describe(self) -> str:
        guess = "a bias?"
        if self.is_like_truncation:
            guess = "truncation? If that is meant, declare truncates=True"
        elif "zero" in self.direction:
            guess = f"a scale or an eps that is off by {self.relative:.2%}?"
        seen = f"{self.calls} calls with different data" if self.calls > 1 else "one call"
        return (
            f"the error is systematic, {self.ulps:.2f} ulp {self.direction}: {guess}\n"
            f"  the mean of {self.elements} elements from {seen}; "
            f"rounding explains {self.allowed:.2f} ulp"
        )


class Errors:
    """The signed errors of the larger half of one call's output."""

    def __init__(self, bound: Bound, got: Array, accepted: Accepted | None = None) -> None:
        self.bound, flat = bound, bound.allowance.sizes.flat
        self._grid = grid = bound.allowance.grid
        with np.errstate(all="ignore"):
            index = np.arange(0, size(flat), sampling_step(size(flat), _MOST))
            expected, values = sample(flat, _MOST), as_floats(sample(got, _MOST))
            sizes = np.abs(expected)
            usable = (sizes > grid.tiniest) & (sizes < grid.largest) & np.isfinite(values)
            if usable.any():
                usable &= sizes >= np.median(sizes[usable])
            # Measured from the rounded value, a correctly rounded output has no error at all.
            errors = (values - grid.nearest(expected)) / grid.spacing(expected)
        if accepted is not None and (far := usable & (np.abs(errors) > _CLIP)).any():
            usable &= ~(far & accepted().reshape(-1)[index])
        self.index, self.count = index[usable], np.count_nonzero(usable)
        self._expected = expected[usable]
        self._ulp = grid.spacing(self._expected)
        self._sizes = np.abs(errors[usable])
        self._errors = np.clip(errors[usable], -_CLIP, _CLIP)

    def is_like(self, first: "Errors") -> bool:
        """Far larger errors mean unfair data: a kernel may count on more than its op says."""
        return bool(self.count and np.mean(self._sizes) <= 2 * np.mean(first._sizes) + 1)

    def _means(self, errors: Array) -> Array:
        return np.array([np.mean(errors * np.sign(self._expected)), np.mean(errors)])

    @property
    def means(self) -> Array:
        return self._means(self._errors)

    @property
    def is_suspect(self) -> bool:
        if not self.count:
            return False
        drift = np.max(np.abs(self.means)) - _SUSPECT * self.standard_error
        return bool(drift > _LIMIT and drift > self.limit)

    @property
    def standard_error(self) -> float:
        return float(self._errors.std()) / math.sqrt(self.count)

    @property
    def limit(self) -> float:
        return _LIMIT_OF_FEW if self.distinct < _FEWEST else _LIMIT

    @cached_property
    def distinct(self) -> int:
        """Equal values have equal errors, and count as one."""
        return int(np.unique(self._expected).size)

    @property
    def relative_ulp(self) -> float:
        return float(np.mean(self._ulp / np.abs(self._expected)))

    def wide_allowance(self) -> float:
        """What the kernel's wide arithmetic and its declarations allow, in ulp."""
        fit, flat = Fit(ONCE, Effort(runs=4, own=True, sums=True)), self.bound.allowance.sizes.flat
        allowed = to_host(self.bound.allowed(fit, like(self.index, flat)))
        return float(np.mean(np.minimum(allowed / self._ulp, _CLIP)))

    @property
    def toward_zero(self) -> Array:
        """The two means of an error of one ulp toward zero in every element."""
        return self._means(-np.sign(self._expected))

    @property
    def intermediates(self) -> Grid | None:
        """The narrow type to which the kernel may round on the way, if any."""
        allowance = self.bound.allowance
        return None if allowance.declared.level == ONCE else allowance.narrow

    def means_of(self, outputs: Arrays) -> Array:
        """The drift of the reference itself, in another run.

        It is the larger of those before and after the last rounding, which differ where the type
        holds the expected values exactly.
        """
        if (run := outputs.get(self.bound.allowance.name)) is None:
            return np.zeros(2)
        with np.errstate(all="ignore"):
            values = as_floats(to_host(run.reshape(-1)[like(self.index, run)]))
            rounded = self._grid.nearest(values) - self._grid.nearest(self._expected)
            before, after = (
                self._means(np.clip(np.nan_to_num(errors / self._ulp), -_CLIP, _CLIP))
                for errors in (values - self._expected, rounded)
            )
        return np.where(np.abs(before) > np.abs(after), before, after)


def can_drift(bound: Bound) -> bool:
    """Stored values have a drift of their own, and a complex value has no sign."""
    allowance = bound.allowance
    return bound.has_levels and not allowance.is_stored and not is_complex(allowance.sizes.flat)


def find_drift(first: Errors, fresh: Iterable[Errors]) -> Drift | None:
    """The drift of a call, if any. `fresh` makes more calls, and is read only as far as needed."""
    if not first.is_suspect:
        return None
    # Everything is measured in the direction in which the first call drifts.
    signs, limits = np.sign(first.means), np.full(2, first.limit)
    if first.bound.allowance.declared.truncates:
        limits += _TRUNCATED * np.maximum(signs * first.toward_zero, 0)
    calls = [first]

    def excess() -> Array:
        return np.asarray(signs * np.mean([call.means for call in calls], axis=0) - limits)

    def standard_error() -> Array:
        return _standard_error([call.means for call in calls])

    if first.distinct >= _FEWEST:  # what comes from weights does not change from call to call
        limits += first.standard_error
    if (excess() > 0).any():
        limits += _constants_allowance(calls, signs)
    if (excess() <= 0).all():
        return None
    for errors in fresh:
        if errors.is_like(first):
            calls.append(errors)
        if (excess() <= 0).all():
            return None
        is_enough = len(calls) >= max(_FEWEST_CALLS, _FEWEST_VALUES / first.distinct)
        if is_enough and (excess() > _BEYOND_DOUBT * standard_error()).any():
            break
    if first.distinct < _FEWEST and len(calls) < _FEWEST:
        return None
    limits += _SURE * standard_error()
    # The allowances that cost runs of the reference, each only if the drift still stands.
    for allowance in (_steps_allowance, _wide_allowance):
        if (excess() > 0).any():
            limits += allowance(calls, signs)
    if (excess() <= 0).all():
        return None
    # Where all values have one sign the two means are one, and the first names it better.
    kind = int(np.argmax(np.round(excess(), 9)))
    ulps = float(excess()[kind] + limits[kind])
    return Drift(
        ulps,
        _DIRECTIONS[kind][bool(signs[kind] < 0)],
        ulps * first.relative_ulp,
        float(limits[kind]),
        sum(int(call.count) for call in calls),
        len(calls),
    )


def _constants_allowance(calls: list[Errors], signs: Array) -> Array:
    """The most that the reference drifts this way, with its constants rounded in some form."""
    if (grid := calls[0].intermediates) is None:
        return np.zeros(2)
    runs = (run_rounded(calls[0].bound.allowance.oracle, grid, form) for form in CONSTANT_FORMS[1:])
    drifts = [signs * calls[0].means_of(run) for run in runs]
    return np.asarray(np.max(drifts, axis=0, initial=0))


def _steps_allowance(calls: list[Errors], signs: Array) -> Array:
    """How far it drifts this way with its steps rounded, apart from what is chance."""
    if (grid := calls[0].intermediates) is None:
        return np.zeros(2)
    modelled, own = [], []
    for call in calls:
        oracle = call.bound.allowance.oracle
        modelled.append(signs * call.means_of(run_rounded(oracle, grid, with_steps=True)))
        own.append(signs * call.means_of(oracle.in_own_dtypes))
    if calls[0].distinct < _FEWEST:  # a kernel's steps may as well round the other way
        return np.asarray(np.max(np.mean(np.abs([modelled, own]), axis=1), axis=0))
    sure = (np.mean(each, axis=0) - _SUSPECT * _standard_error(each) for each in (modelled, own))
    return np.asarray(np.max([*sure, np.zeros(2)], axis=0))


def _standard_error(means: list[Array]) -> Array:
    if len(means) == 1:
        return np.zeros(2)
    return np.asarray(np.std(means, axis=0, ddof=1) / math.sqrt(len(means)))


def _wide_allowance(calls: list[Errors], signs: Array) -> Array:
    return np.full(2, calls[0].wide_allowance())
