"""Errors that come back: a fault that is no larger than rounding, but is no chance either.

Move the inputs by a few percent, and every rounding falls anew. The error of a wrong scale or of a
dropped term stays where it was. So the errors of two calls are multiplied, element by element and
in standard errors, and the mean of the products is the square of the part that they share.

Some rounding comes back too: that of constants, tables and weights, and of a function that
saturates. The reference shows how much, when it is rounded in the same ways.
Witnesses: a_scale_that_hides_in_rounding, and a_saturating_function.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from opcase.arrays.dtypes import Array, sampling_step
from opcase.arrays.neutral import Placed, as_floats, like, sample, size, to_host
from opcase.judge.allowance import NARROW_PRODUCTS, REDUCED_PRODUCTS, Effort
from opcase.judge.bound import MOST_WORST, Bound, Fit
from opcase.judge.measure.noise import CONSTANT_FORMS
from opcase.judge.measure.oracle import Oracle
from opcase.judge.measure.rounded import run_rounded
from opcase.ops.accuracy import ONCE, STEPWISE

# In standard errors. Weights that a kernel has folded and rounded come to about a half.
_LIMIT = 0.7
# Each of this many further calls must show it.
_CALLS = 3
# A few large errors must not outvote the others.
_CLIP = 4
_SAMPLE = 1 << 12
# Products that truncate their operands, as TF32 may, have errors that are correlated by less.
_CORRELATED = 0.9


class Recurrence(NamedTuple):
    """In standard errors."""

    size: float
    allowed: float
    # The element at which it is plainest.
    place: list[int]
    got: complex
    expected: complex

    def describe(self) -> str:
        return (
            f"the error is systematic: it comes back on other data, at {self.size:.2f} times "
            "the size of rounding errors\n"
            f"  plainest at {self.place}: got {self.got:.9g}, expected {self.expected:.9g}\n"
            f"  in {_CALLS + 1} calls; rounded constants and weights explain {self.allowed:.2f}"
        )


class _Errors:
    """Measures errors in the standard errors of the first call."""

    def __init__(self, bound: Bound, fit: Fit) -> None:
        self._name, flat = bound.allowance.name, bound.allowance.sizes.flat
        self._step = sampling_step(size(flat), _SAMPLE)
        self.index = np.arange(0, size(flat), self._step)
        found = bound.allowance.at(fit.level, fit.effort, like(self.index, flat))
        self._deviations, self._besides = map(_on_host, found)
        self._count = max(int((flat[:: self._step] != 0).sum()), self.index.size / 16)

    def of(self, got: Placed | None, oracle: Oracle) -> Array:
        if got is None:
            return np.zeros(self.index.size)
        exact = oracle.exact[self._name].reshape(-1)
        values = like(got, exact).reshape(-1)
        errors = to_host(as_floats(values[:: self._step]) - as_floats(exact[:: self._step]))
        sizes = np.maximum(np.abs(errors) - self._besides, 0) / self._deviations
        # An element that is further out has been excused.
        sizes = np.where(sizes <= MOST_WORST, np.minimum(sizes, _CLIP), 0)
        return np.asarray(np.where(sizes > 0, errors / np.abs(errors) * sizes, 0))

    def shared(self, first: Array, second: Array) -> float:
        return float(np.vdot(first, second).real / self._count)


def _on_host(amount: Placed | float) -> Array:
    return np.asarray(amount) if isinstance(amount, float) else to_host(amount)


def may_recur(bound: Bound, fit: Fit) -> bool:
    """A library's float32 function errs in the same way each time, as does truncation to TF32."""
    allowance = bound.allowance
    is_spared = fit.level in (ONCE, REDUCED_PRODUCTS) or allowance.is_code or allowance.is_stored
    return not is_spared and fit.rms > _LIMIT


def find_recurrence(
    bound: Bound, fit: Fit, got: Placed, fresh: Iterable[tuple[Oracle, Placed]]
) -> Recurrence | None:
    """For an output that has passed. `fresh` makes more calls, and is read only as needed."""
    if not may_recur(bound, fit):
        return None
    oracle, calls = bound.allowance.oracle, list[tuple[Oracle, Placed]]()
    with np.errstate(all="ignore"):
        errors = _Errors(bound, fit)
        first = errors.of(got, oracle)
        for call in fresh:
            calls.append(call)
            if errors.shared(first, errors.of(call[1], call[0])) <= _LIMIT**2:
                return None
            if len(calls) == _CALLS:
                return _confirmed(bound, fit, got, calls)
    return None


def are_the_same_errors(name: str, calls: Iterable[tuple[Oracle, Placed]]) -> bool:
    """For an output that has failed, in two calls on nearly the same data."""
    first, second = (
        np.nan_to_num(as_floats(sample(got, _SAMPLE)) - sample(oracle.exact[name], _SAMPLE))
        for oracle, got in calls
    )
    sizes = np.linalg.norm(first) * np.linalg.norm(second)
    return bool(np.vdot(first, second).real > _CORRELATED * sizes)


def _confirmed(
    bound: Bound, fit: Fit, got: Placed, calls: list[tuple[Oracle, Placed]]
) -> Recurrence | None:
    """The same against better standard errors, and with all that may explain it."""
    allowance, oracle = bound.allowance, bound.allowance.oracle
    is_tight = fit.level == NARROW_PRODUCTS and allowance.follows_reference
    level = allowance.declared.level if allowance.is_narrow and not is_tight else fit.level
    effort = Effort(max(fit.effort.runs, 4), False, True, fit.effort.is_lossy, fit.effort.pairs)
    fit = Fit(level, effort)
    errors = _Errors(bound, fit)
    first, later = errors.of(got, oracle), [errors.of(values, other) for other, values in calls]
    shared = min(errors.shared(first, each) for each in later)
    allowed = (_LIMIT * bound.for_chance(fit)) ** 2
    if shared > allowed:
        other = calls[0][0]
        runs = zip(_rounded_runs(bound, fit, oracle), _rounded_runs(bound, fit, other), strict=True)
        own = (errors.shared(errors.of(a, oracle), errors.of(b, other)) for a, b in runs)
        # Twice, since a kernel's constants and steps are not quite the reference's.
        allowed += 2 * max(0, *own)
    if shared <= allowed:
        return None
    at = int(np.argmax(np.abs(first + sum(later))))
    index = np.unravel_index(errors.index[at], allowance.sizes.shape)
    values = (as_floats(sample(x, _SAMPLE))[at].item() for x in (got, allowance.sizes.flat))
    return Recurrence(math.sqrt(shared), math.sqrt(allowed), list(map(int, index)), *values)


def _rounded_runs(bound: Bound, fit: Fit, oracle: Oracle) -> list[Placed | None]:
    grid = bound.allowance.roundings(fit.level).narrow
    assert grid
    with_steps = fit.level == STEPWISE or (
        bound.has_levels and bound.allowance.declared.level == STEPWISE
    )
    runs = [run_rounded(oracle, grid, form, with_steps) for form in CONSTANT_FORMS]
    return [run.get(bound.allowance.name) for run in (*runs, oracle.in_own_dtypes)]
