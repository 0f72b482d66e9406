"""Which outputs have a meaning when an input that the op says nothing about is NaN or infinite.

Right kernels disagree on much of that, such as 0 times infinity. So the reference is run again
with stand-ins for those values, and an element of an output is held only to this:

- An infinity has a meaning where the reference agrees with its own result on a huge stand-in.
  NaN passes too where it may be 0 times infinity: if the infinity's factor can round to 0, or if
  the reference ignores another infinity, which a mask may have multiplied. It also passes where
  the factor is a sum of terms of both signs, as x - mean is, since each may be multiplied apart.
- NaN has a meaning where the element depends on it and the reference passes it on: the kernel
  must not give a finite value. In a type that has no NaN, it may give anything there.
- An infinite incoming gradient is an overflow, which a kernel must pass on, as either.
- An element that depends on neither is right, or is NaN, as when a mask multiplies.
"""

import math
from collections.abc import Iterator

import numpy as np

from opcase.arrays.dtypes import INTEGERS, PACKED, Array, are_equal, name_of, narrowed, widened
from opcase.arrays.neutral import to_host
from opcase.arrays.rng import Rng
from opcase.judge.allowance import Effort
from opcase.judge.bound import Bound, Fit
from opcase.judge.measure.oracle import on_host
from opcase.judge.problem import Problem
from opcase.judge.standard import Tolerance
from opcase.ops.accuracy import ONCE, STEPWISE
from opcase.ops.reference import Tensors

# Far beyond what any input holds, with room for a few products of it in float64.
_HUGE = 1e60
# Of both signs, and of two sizes, since an op may ignore some of these as a maximum does.
_ORDINARY = (0.375, -0.625, 500.0, -700.0)
# So many of an input's infinities are tried, to find one that the reference ignores.
_MOST_TRIED = 16
# To find a factor of mixed signs, the inputs are scaled so often, by up to this either way.
_SCALED_RUNS = 8
_MOST_SCALE = 16.0


def meaningful_parts(problem: Problem, outputs: Tensors) -> Iterator[tuple[Problem, Tensors]]:
    """What to judge in place of a kernel's outputs. Elements that do not count are made right."""
    unlisted = {name: mask for name in problem.inputs if (mask := _unlisted(problem, name)).any()}
    if unlisted and not problem.call.op.open_outputs:  # whose size a stand-in would change
        yield from _Meaning(problem, unlisted).parts(outputs)
    else:
        yield problem, outputs


def has_unlisted(problem: Problem) -> bool:
    return any(_unlisted(problem, name).any() for name in problem.inputs)


def _unlisted(problem: Problem, name: str) -> Array:
    """An input's non-finite elements, but for the `special` ones, which the op vouches for."""
    values, listed = widened(problem.inputs[name]), problem.call.op.special.get(name, ())
    mask = np.asarray(~np.isfinite(values))
    if mask.any():
        mask &= ~np.isin(values, listed) & ~(np.isnan(values) & np.isnan(listed).any())
    return mask


class _Meaning:
    """The reference's results with stand-ins for the non-finite elements."""

    def __init__(self, problem: Problem, unlisted: Tensors) -> None:
        self._problem, self._unlisted = problem, unlisted
        self._inputs = {name: widened(values) for name, values in problem.inputs.items()}
        self._has_nan = any(np.isnan(self._inputs[n][mask]).any() for n, mask in unlisted.items())
        stand_ins = (self._with_stand_in(value) for value in _ORDINARY)
        self._ordinary = [each for each in stand_ins if each]
        self._limit = self._with_stand_in(_HUGE)

    def _with_stand_in(self, value: float) -> Problem | None:
        inputs = dict(self._problem.inputs)
        for name, mask in self._unlisted.items():
            values = self._inputs[name]
            if value == _HUGE:  # which no narrower type holds
                inputs[name] = np.where(mask, np.copysign(value, values.real), values)
            else:
                inputs[name] = narrowed(np.where(mask, value, values), name_of(inputs[name].dtype))
        problem = self._problem.with_inputs(inputs)
        return problem if problem.is_valid else None

    def parts(self, outputs: Tensors) -> Iterator[tuple[Problem, Tensors]]:
        if not self._ordinary:
            return
        counted, spared = {}, {}
        for name in self._problem.compared:
            got, true = widened(outputs[name]), widened(self._problem.oracle.expected[name])
            with np.errstate(all="ignore"):
                depends = self._depends(name)
                unrelated = ~depends & np.isfinite(got)
                has_meaning = depends & self._has_meaning(name, got, true)
            counted[name] = has_meaning | (unrelated & np.isfinite(true))
            # The reference spreads NaN here, and the kernel does not.
            spared[name] = unrelated & ~np.isfinite(true)
            if name_of(outputs[name].dtype) in INTEGERS | PACKED:
                has_code = ~np.isnan(true)
                counted[name], spared[name] = counted[name] & has_code, spared[name] & has_code
        yield self._problem, _only(counted, outputs, self._problem)
        if any(mask.any() for mask in spared.values()):
            yield self._ordinary[0], _only(spared, outputs, self._ordinary[0])

    def _depends(self, name: str) -> Array:
        first, *others = (p.oracle.expected[name] for p in (*self._ordinary, self._limit) if p)
        return np.asarray(np.any([first != other for other in (first, *others)], axis=0))

    def _has_meaning(self, name: str, got: Array, true: Array) -> Array:
        if self._has_nan:
            return np.asarray(np.isnan(true) & np.isfinite(got))
        has_meaning = self._agrees_with_limit(name, true)
        if self._unlisted.keys() <= self._problem.call.op.incoming_gradients:
            return np.asarray(has_meaning & np.isfinite(got))
        is_nan = has_meaning & np.isnan(got)
        if is_nan.any() and not self._ignores_an_infinity():
            is_nan = is_nan & np.isinf(true)
            if not self._has_factor_of_mixed_signs(name, has_meaning & np.isinf(true)):
                is_nan = self._may_round_to_zero(name, is_nan)
        return np.asarray(has_meaning & ~is_nan)

    def _has_factor_of_mixed_signs(self, name: str, infinite: Array) -> bool:
        """Whether positive scales on the inputs can turn an infinity round, as no product's can."""
        if self._limit is None or not infinite.any():
            return False
        oracle = self._limit.oracle
        signs = np.sign(oracle.expected[name][infinite])
        for run in range(_SCALED_RUNS):
            inputs = on_host(oracle.copies())
            for each in oracle.floats:
                powers = Rng("signs", each, run).uniform(-1, 1, inputs[each].shape)
                inputs[each] *= _MOST_SCALE**powers
            scaled = on_host(oracle.run(inputs)).get(name)
            if scaled is not None and (signs * scaled[infinite] < -math.sqrt(_HUGE)).any():
                return True
        return False

    def _may_round_to_zero(self, name: str, among: Array) -> Array:
        """The elements for which 0 is within the bound, on every finite stand-in."""
        dtype = self._problem.call.outputs[name].dtype
        for problem in self._ordinary:
            if among.any():
                bound = Bound(problem.oracle, name, dtype, Tolerance(), None)
                level = STEPWISE if bound.has_levels and bound.allowance.narrow else ONCE
                fit = Fit(level, Effort(runs=4, own=True, sums=True))
                allowed = to_host(bound.allowed(fit, slice(0, None))).reshape(among.shape)
                among = among & (np.abs(bound.expected) <= allowed)
        return among

    def _ignores_an_infinity(self) -> bool:
        """Whether NaN in the place of one changes no output."""
        oracle = self._ordinary[0].oracle
        for name, mask in self._unlisted.items():
            places = np.flatnonzero(mask)
            for at in np.unique(places[np.linspace(0, places.size - 1, _MOST_TRIED, dtype=int)]):
                inputs = on_host(oracle.copies())
                inputs[name].reshape(-1)[at] = np.nan
                outputs = on_host(oracle.run(inputs))
                if outputs and all(
                    are_equal(x, oracle.expected[n]).all() for n, x in outputs.items()
                ):
                    return True
        return False

    def _agrees_with_limit(self, name: str, true: Array) -> Array:
        if self._limit is None or true.dtype.kind != "f":
            return np.zeros(true.shape, bool)
        limit = widened(self._limit.oracle.expected[name])
        # Even the logarithm of the stand-in is this large.
        runs_away = np.isinf(true) & (np.sign(true) * limit > 100)
        return np.asarray(runs_away | np.isclose(limit, true, rtol=1e-9, atol=1e-20))


def _only(masks: Tensors, outputs: Tensors, problem: Problem) -> Tensors:
    """The marked elements of the outputs, and the problem's right values elsewhere."""
    kept = dict(outputs)
    for name, mask in masks.items():
        right = narrowed(problem.oracle.expected[name], problem.call.outputs[name].dtype)
        kept[name] = np.where(mask, outputs[name], right)
    return kept
