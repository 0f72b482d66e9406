"""Integers that come from floats, where a rounding error can tip the result either way.

An element may have the value that the reference gives on inputs a few roundings away. A kernel
tips each near tie on its own, so no single run need give its whole answer. But elements that
change together, as the two places of a swap in a sort do, must come from one run: else the answer
could name an index twice. They are found as the elements that change in exactly the same runs.

A narrow float that an op calls a choice, as a quantiser does its scale, is judged by its code.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from opcase.arrays.disturbance import PRODUCTS
from opcase.arrays.dtypes import INTEGERS, Array, bits, name_of, narrowed
from opcase.arrays.grid import Grid
from opcase.arrays.neutral import to_host
from opcase.judge.measure.jumps import TOUCH_STEP
from opcase.judge.measure.noise import Roundings, Tipping
from opcase.judge.measure.oracle import Arrays, Oracle

# A few roundings of float32, and the runs in which to find an element's other value.
ROUNDING_STEP = 2.0**-21
_ROUNDING_RUNS = 12
# Elements that only happened to change together are told apart by more runs, with smaller steps.
_PARTING_STEPS = (2.0**-21, 2.0**-23, 2.0**-22, 2.0**-24)
_PARTING_RUNS = 128
_TOUCH_RUNS = 4
# The runs with rounded steps round this many times as coarsely, to reach every tie.
_COARSER = 2
_STEPWISE_RUNS = 64
# A quantiser's outputs. These may also tip an exact tie, if a step before it is inexact.
_CODES = ("int4", "uint4", "int8", "uint8")


class Ties:
    """The other values that an integer output may have."""

    def __init__(self, oracle: Oracle, name: str, got: Array, narrow: Grid | None = None) -> None:
        """`narrow` is the 16-bit type in which a quantiser may have computed its codes."""
        self._oracle, self._name, self._narrow = oracle, name, narrow
        self._dtype = name_of(got.dtype)
        self._got, self._expected = self._codes(got), self._codes(oracle.expected[name])

    def _codes(self, values: Array) -> Array:
        """Integers, which differ by 1 where the values are neighbours."""
        rounded = narrowed(values, self._dtype)
        return rounded if self._dtype in INTEGERS else bits(rounded)

    def rounded_otherwise(self) -> Array:
        """Where rounding explains the value."""
        self._oracle.check_repeatable()
        differs = self._got != self._expected
        single = self._values(self._oracle.single)
        answers = (single, self._values(self._oracle.in_own_dtypes) if self._narrow else single)
        if any(np.array_equal(answer, self._got) for answer in answers):
            return np.ones(self._got.shape, bool)
        runs = [self._nearby(ROUNDING_STEP, run) for run in range(_ROUNDING_RUNS)]
        is_near = np.logical_or.reduce([run == self._got for run in runs]) & ~self.exact
        right = np.asarray(~differs | is_near | (single == self._got))
        if right.all():
            return np.asarray(~self._mixed([single, *runs]))
        is_code = self._dtype in _CODES or self._dtype not in INTEGERS
        if self._narrow is not None:
            right |= self._tipped_by_steps(self._narrow, ~right & (is_code | ~self.exact))
        elif is_code:
            right |= self._tipped_by_steps(Grid.of("float32"), ~right)
        return right

    @cached_property
    def exact(self) -> Array:
        """Where the value is the other side of an exact tie, which the op's rule decides."""
        runs = (self._nearby(TOUCH_STEP, run) for run in range(_TOUCH_RUNS))
        return np.asarray(np.logical_or.reduce([run == self._got for run in runs]))

    def _values(self, outputs: Arrays) -> Array:
        if self._name not in outputs:
            return self._expected
        return self._codes(to_host(outputs[self._name]))

    def _nearby(self, step: float, run: int) -> Array:
        return self._values(self._oracle.run_nearby(step, run))

    def _further_runs(self) -> Iterator[Array]:
        for run in range(_PARTING_RUNS):
            yield self._nearby(
                _PARTING_STEPS[run % len(_PARTING_STEPS)], 2 * (_ROUNDING_RUNS + run)
            )

    def _mixed(self, runs: list[Array]) -> Array:
        """Where the output takes values that belong together from different runs."""
        unstable = np.flatnonzero(np.logical_or.reduce([run != self._expected for run in runs]))
        got, expected = self._got.reshape(-1)[unstable], self._expected.reshape(-1)[unstable]
        answers = [expected, *(run.reshape(-1)[unstable] for run in runs)]
        is_mixed = _in_mixed_group(got, np.array(answers))
        further = self._further_runs()
        while is_mixed.any() and (run := next(further, None)) is not None:
            answers.append(run.reshape(-1)[unstable])
            is_mixed = _in_mixed_group(got, np.array(answers))
        mask = np.zeros(self._got.size, bool)
        mask[unstable] = is_mixed
        return mask.reshape(self._got.shape)

    def _tipped_by_steps(self, grid: Grid, wanted: Array) -> Array:
        """Where a code is next to the expected one, and rounding each step can tip it there."""
        found = np.zeros(self._got.shape, bool)
        offsets = self._got.astype(np.float64) - self._expected
        if not wanted.any() or np.abs(offsets[wanted]).max() > 1:
            return found
        oracle = self._oracle
        followed = oracle.rounded_inputs
        for run in range(_STEPWISE_RUNS):
            noise = Tipping(Roundings(grid, followed, PRODUCTS, steps=True), run, _COARSER)
            outputs = oracle.run(oracle.copies(), disturbance=noise, narrow_inputs=followed)
            values = self._values(outputs)
            found |= (values.astype(np.float64) - self._expected) * offsets > 0
            if found[wanted].all():
                break
        return np.asarray(found & wanted)


def _in_mixed_group(got: Array, answers: Array) -> Array:
    """`answers` has a row for each run, the expected one first."""
    changes = np.packbits(answers != answers[0], axis=0)
    groups = np.unique(changes, axis=1, return_inverse=True)[1].reshape(-1)
    misses = np.array([np.bincount(groups, answer != got) for answer in answers])
    return np.asarray(misses.min(axis=0)[groups] > 0)
