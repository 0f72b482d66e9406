"""Experiments on the reference. Each gives, for every element of every output, how far it moved.

A probe takes the largest movement over a number of seeded runs, so more runs can only raise it,
and the same number gives the same answer whichever kernel asked first.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import Array, widened
from opcase.arrays.grid import Grid
from opcase.judge.measure.disturbances import Nudges, Roundings, Weights
from opcase.judge.measure.oracle import Oracle, Tensors, as_wide, largest_finite

Probe = TypeVar("Probe", bound=Callable[..., Any])

# Far below float32's resolution and far above float64's: it measures a slope.
FINE_STEP = 2.0**-40
# The same for a reference that computes in float32.
COARSE_STEP = 2.0**-16
# Sixteen roundings of float32: what a kernel's own error can carry across a jump.
_NEAR_STEP = 2.0**-20
# Only a value that is exactly on a jump feels this.
TOUCH_STEP = 2.0**-44
# A slope of over this many times the data's size is a jump, as in floor.
_STEEPEST_INPUT = 2.0**24
# Lower, since a formula's intermediates are on a jump far more often than its inputs.
_STEEPEST_STEP = 2.0**18
# From this slope on, the reference is asked whether it gives the same answer twice.
_SUSPICIOUS = 2.0**8
# Enough to give every intermediate other low bits, and little enough to keep its size.
_OTHER_DATA = 2.0**-4
AMPLIFICATION = 3


def remembered(probe: Probe) -> Probe:
    """Keeps a function's answers with the oracle that is its first argument."""

    @wraps(probe)
    def recall(oracle: Oracle, *arguments: Any) -> Any:
        key = (probe, *arguments)
        if key not in oracle.learnt:
            with np.errstate(all="ignore"):
                oracle.learnt[key] = probe(oracle, *arguments)
        return oracle.learnt[key]

    return cast(Probe, recall)


@remembered
def largest(oracle: Oracle, probe: Callable[..., Tensors], runs: int, *arguments: Any) -> Tensors:
    """The largest finite answer of `probe(oracle, run, *arguments)` over the first `runs` runs."""
    done = runs // 4
    found = dict(largest(oracle, probe, done, *arguments)) if done else {}
    for run in range(done, runs):
        for name, moved in probe(oracle, run, *arguments).items():
            moved[~np.isfinite(moved)] = 0
            found[name] = np.maximum(moved, found[name], out=moved) if name in found else moved
    return found


def input_slopes(oracle: Oracle, run: int, step: float) -> Tensors:
    """How far an element moves when the inputs move by their own size."""
    params = dict(oracle.params)
    # A kernel rounds its parameters too. Only some runs move them, as one may select a branch.
    if run % 4 == 3 or not oracle.floats:
        generator = np.random.Generator(np.random.PCG64([run, 2]))
        for name, value in params.items():
            if isinstance(value, float):
                params[name] = value * (1 + step * float(generator.standard_normal()))
    return _slopes(oracle, oracle.run(oracle.jittered(step, run), params), step, _STEEPEST_INPUT)


def step_slopes(oracle: Oracle, run: int, step: float) -> Tensors:
    """How far an element moves when the formula's intermediates move by their own size."""
    nudges = Nudges(run, step, _weights(oracle), _extent(oracle))
    return _slopes(oracle, oracle.run_traced(nudges), step, _STEEPEST_STEP)


def _slopes(oracle: Oracle, outputs: Tensors, step: float, steepest: float) -> Tensors:
    slopes = oracle.distances(outputs)
    for name, slope in slopes.items():
        slope /= step
        if np.fmax.reduce(slope, initial=0) > _SUSPICIOUS * _data_size(oracle, name):
            oracle.check_repeatable()
        slope[slope > min(steepest, 1 / (16 * step)) * _data_size(oracle, name)] = 0
    return slopes


@remembered
def _data_size(oracle: Oracle, name: str) -> float:
    return max(oracle.largest_input, largest_finite(oracle.expected[name]))


@remembered
def _weights(oracle: Oracle) -> Weights:
    weights = Weights()
    oracle.run_traced(weights)
    return weights


def _extent(oracle: Oracle) -> int:
    kept = {length for values in oracle.expected.values() for length in values.shape}
    lengths = {length for values in oracle.inputs.values() for length in values.shape}
    return max(lengths - kept, default=1)


def disturbed(oracle: Oracle, disturbance: Disturbance) -> Tensors:
    """The reference's outputs under a disturbance of its steps and its parameters."""
    # Disturbing the parameters here, and the outputs below, reaches even an untraceable reference.
    with np.errstate(all="ignore"):
        params = {
            name: disturbance.constant(value) if isinstance(value, float) else value
            for name, value in oracle.params.items()
        }
        outputs = oracle.run_traced(disturbance, params) or oracle.run(oracle.copies(), params)
        return {
            name: disturbance.result(values, ()) if values.dtype.kind in "fc" else values
            for name, values in outputs.items()
        }


def rounded_step_errors(oracle: Oracle, run: int, grid: Grid) -> Tensors:
    return oracle.distances(disturbed(oracle, Roundings(run, grid)))


def amplified_step_errors(oracle: Oracle, run: int, grid: Grid) -> Tensors:
    """These tip a step over a threshold that rounding reaches only rarely, as a ReLU's in a net."""
    return oracle.distances(disturbed(oracle, Roundings(run, grid, AMPLIFICATION)))


def jumps(oracle: Oracle, run: int) -> Tensors:
    """How far an element moves on inputs that are a few roundings of float32 away."""
    return oracle.distances(oracle.run_nearby(_NEAR_STEP, run))


def exact_jumps(oracle: Oracle, run: int) -> Tensors:
    """How far it moves on the slightest change, which is only far at an exact tie."""
    return oracle.distances(oracle.run_nearby(TOUCH_STEP, run))


def float32_errors(oracle: Oracle, run: int) -> Tensors:
    """The error of the reference in float32: on the inputs, then on others that are like them.

    In one run, the few elements that cancel may all round well by luck.
    """
    if run == 0:
        return oracle.distances(oracle.single)
    inputs = oracle.jittered(_OTHER_DATA, run, single=True)
    wide = oracle.run({name: widened(values) for name, values in inputs.items()})
    single = oracle.run(inputs) if wide else {}
    return {
        name: _scaled_back(as_wide(values), as_wide(wide[name]), as_wide(oracle.expected[name]))
        for name, values in single.items()
    }


def _scaled_back(single: Array, wide: Array, expected: Array) -> Array:
    """Where the other inputs give a larger result, its error counts for less."""
    return np.asarray(np.abs(single - wide) * np.fmin(np.abs(expected / wide), 1)).reshape(-1)


def roughness(oracle: Oracle, run: int) -> Tensors:
    """The rounding error of a reference that computes in float32, from its second differences."""
    ahead, behind = (oracle.run_nearby(COARSE_STEP, 2 * run + side) for side in (0, 1))
    both = ahead.keys() & behind.keys()
    return oracle.distances({name: (as_wide(ahead[name]) + behind[name]) / 2 for name in both})
