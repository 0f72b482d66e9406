"""Disturbing a run of the reference with the errors that an honest kernel makes.

Every step gets the error of float32 arithmetic, and those that `Roundings` names get that of a
narrow type. A rule's witness is a test in a test_witnesses.py, with a kernel that gets the wrong
verdict without the rule.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from opcase.arrays.disturbance import Disturbance, Kind, Origin, Step
from opcase.arrays.grid import Grid
from opcase.arrays.neutral import Placed, clipped, namespace
from opcase.judge.measure.coordinates import Coordinates
from opcase.judge.measure.noise_table import noise, shake, shaken
from opcase.judge.measure.weak_steps import WeakSteps

FLOAT32 = 2.0**-24
# The relative error of rounding, in the root mean square, as a share of the largest there can be.
USUAL_ROUNDING = 0.42
# Of a step in float32. It is generous, since a kernel's steps are not the reference's.
WIDE_ERROR = 8 * USUAL_ROUNDING * FLOAT32
# How a kernel may hold a constant: as it is, rounded, or as the rounded reciprocal.
CONSTANT_FORMS = ("wide", "rounded", "reciprocal")
# After more additions in a row a value is an accumulator, which a kernel must keep wide.
# Witness: a_state_in_16_bits.
_MOST_ROUNDED_ADDITIONS = 8
# A sum may be made in a few stages, whose results are rounded. That is as if each term had this
# many times the error of one rounding. Witness: a_sum_in_stages.
_OF_PARTIAL_SUMS = 2
_NONLINEAR = (Kind.FUNCTION, Kind.EXPONENTIAL, Kind.ROUTINE)


class Roundings(NamedTuple):
    """What a kernel rounds to a narrow type. By default, nothing."""

    narrow: Grid | None = None
    # Only what depends on these inputs is rounded. Angles from positions are computed wide.
    narrow_inputs: frozenset[str] = frozenset()
    # The operands of these kinds of product, as tensor cores need. Witness: a_float32_state.
    products: frozenset[Kind] = frozenset()
    # The inputs once more, as when a kernel scales them first. Witness: a_prescaled_operand.
    inputs: bool = False
    # Every intermediate and constant, as eager code does. Witness: eager_steps.
    steps: bool = False
    # Whether it cuts the operands of products short instead, as TF32 may.
    truncates: bool = False
    # Whether some float32 steps err by more, as a long sum in order does. Witness: a_long_sum.
    weak_steps: bool = False


def held_constant(value: float, form: str, grid: Grid) -> float:
    """A constant as a kernel of a narrow type may hold it."""
    if form == "wide" or value == 0 or not math.isfinite(value):
        return value
    if form == "rounded":
        return float(grid.nearest(np.float64(value))) or value
    reciprocal = float(grid.nearest(np.float64(1 / value)))
    return 1 / reciprocal if reciprocal else value


def _is_complement(value: float, previous: float) -> bool:
    """Whether a small constant is 1 - b, by the bits that it lacks or by the constant before."""
    is_short = (value * 2.0**53).is_integer() and float(np.float32(value)) != value
    return 0 < abs(value) < 1 / 8 and (is_short or (value > FLOAT32 and 1 - value == previous))


class Noise(Disturbance):
    """Random errors, each `gain` times as large as it is in a kernel."""

    def __init__(
        self,
        roundings: Roundings,
        seed: int,
        gain: float,
        coordinates: Coordinates | None = None,
        weak_steps: WeakSteps | None = None,
    ) -> None:
        self._roundings, self._gain, self._coordinates = roundings, gain, coordinates
        self._weak_steps = weak_steps
        self._generator, self._previous_constant = random.Random(seed), 0.0
        self._form = CONSTANT_FORMS[seed % len(CONSTANT_FORMS)]
        # That of the steps, if they are rounded.
        self._grid = roundings.narrow if roundings.steps else None

    def _grid_of(self, step: Step) -> Grid | None:
        """The narrow type to which the step's result is rounded, if any."""
        return self._grid if self._grid and is_rounded_step(step.origin) else None

    def _wide_error(self, step: Step) -> float:
        return self._gain * WIDE_ERROR * self._weakness(step)

    def _error(self, grid: Grid) -> float:
        return self._gain * USUAL_ROUNDING * grid.roundoff

    def operand(self, values: Placed, at: int, step: Step) -> Placed:
        origin, roundings = step.origins[at], self._roundings
        if origin is None and self._coordinates:
            values = self._coordinates.moved(values, self._generator, self._gain * WIDE_ERROR)
        if step.kind is Kind.SUM and self._grid and step.origin.is_narrow:
            return shaken(self._generator, values, _OF_PARTIAL_SUMS * self._error(self._grid))
        if roundings.narrow and step.origin.is_narrow and self._is_rounded_operand(at, step):
            return self._rounded(values, roundings.narrow, roundings.truncates)
        if (grid := self._grid_of(step)) and not (origin and origin.is_narrow):
            # A table or a wide weight has the one error that rounding it makes.
            error = grid.nearest(values) - values
            values = namespace(values).where(error == error, values + self._gain * error, values)
        elif not grid and (origin is None or origin.is_input or self._weakness(step) > 1):
            return shaken(self._generator, values, self._wide_error(step))
        return values

    def _weakness(self, step: Step) -> float:
        return self._weak_steps.factor_at(step) if self._weak_steps else 1

    def _is_rounded_operand(self, at: int, step: Step) -> bool:
        origin, roundings = step.origins[at], self._roundings
        is_input = origin is not None and origin.is_narrow and origin.is_input
        if roundings.steps and origin and is_rounded_step(origin) and not is_input:
            return False
        if step.kind in roundings.products:
            return True
        if step.kind is Kind.SUM and Kind.PRODUCT in roundings.products:
            return origin is not None and origin.has_products
        return is_input and (roundings.inputs or (roundings.steps and step.kind in _NONLINEAR))

    def constant(self, value: float, step: Step) -> float:
        error = 0.0
        if grid := self._grid_of(step):
            error = held_constant(value, self._form, grid) - value if math.isfinite(value) else 0
        previous, self._previous_constant = self._previous_constant, value
        if _is_complement(value, previous):  # witness: betas_as_floats
            error += self._generator.choice((-FLOAT32, FLOAT32))
        if self._coordinates:
            error += self._coordinates.error_of(value, self._generator) * WIDE_ERROR
        return value + self._gain * error

    def change(self, result: Placed, step: Step) -> None:
        grid = self._grid_of(step)
        if grid is None or _is_exact(step):
            shake(self._generator, result, self._wide_error(step))
        else:
            self._round(result, grid)

    def _rounded(self, values: Placed, grid: Grid, truncates: bool = False) -> Placed:
        error = self._error(grid)
        rounded = shaken(self._generator, values, error, centre=1 - truncates * 3**0.5 * error)
        return rounded + self._underflow(values, grid) if _underflows(grid) else rounded

    def _round(self, values: Placed, grid: Grid) -> None:
        """The same in place."""
        shake(self._generator, values, self._error(grid))
        if _underflows(grid):
            values += self._underflow(values, grid)

    def _underflow(self, values: Placed, grid: Grid) -> Placed:
        """A subnormal number errs by up to half the smallest one."""
        reach = clipped(values.real, -grid.tiniest / 2, grid.tiniest / 2)
        return reach * noise(self._generator, values, self._gain / 3**0.5)


def _underflows(grid: Grid) -> bool:
    """Only float16 has subnormal numbers where data may be. Witness: subnormal_steps."""
    return grid.tiniest >= FLOAT32


def is_rounded_step(origin: Origin) -> bool:
    """Whether eager code in the narrow type rounds a value of this origin."""
    return origin.is_narrow and origin.additions <= _MOST_ROUNDED_ADDITIONS


def _is_exact(step: Step) -> bool:
    """Whether it only scales by a power of two."""
    if step.kind not in (Kind.MULTIPLY, Kind.DIVIDE):
        return False
    return any(type(x) in (int, float) and abs(math.frexp(x)[0]) == 0.5 for x in step.operands)


class Tipping(Noise):
    """Errors that are large enough to tip a value over a threshold, where rounding can.

    A value that the narrow type holds has no error, so an exact tie stays one.
    """

    def operand(self, values: Placed, at: int, step: Step) -> Placed:
        origin, grid = step.origins[at], self._grid_of(step)
        if grid and step.kind is Kind.DIVIDE and at == 1:
            # A kernel may multiply by the reciprocal. Witness: a_quantiser_by_reciprocal.
            reciprocal = self._rounded(1 / values, grid)
            is_moved = (reciprocal != 1 / values) & namespace(values).isfinite(reciprocal)
            return namespace(values).where(is_moved, 1 / reciprocal, values)
        if not (self._roundings.narrow and step.origin.is_narrow):
            return values
        if step.kind in self._roundings.products:  # a kernel may round its partial sums
            return super()._rounded(values, self._roundings.narrow)
        return self._rounded(values, grid) if grid and not (origin and origin.is_narrow) else values

    def change(self, result: Placed, step: Step) -> None:
        if grid := self._grid_of(step):
            result[...] = self._rounded(result, grid)

    def _rounded(self, values: Placed, grid: Grid, truncates: bool = False) -> Placed:
        moved = super()._rounded(values, grid, truncates)
        return namespace(values).where(grid.nearest(values) == values, values, moved)
