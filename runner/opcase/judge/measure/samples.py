"""Measuring the error of honest rounding, from a few disturbed runs of the reference."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.neutral import Placed, namespace
from opcase.judge.measure.coordinates import Coordinates
from opcase.judge.measure.lossy import loses_precision
from opcase.judge.measure.noise import FLOAT32, USUAL_ROUNDING, WIDE_ERROR, Noise, Roundings
from opcase.judge.measure.oracle import Arrays, Oracle, remembered
from opcase.judge.measure.sizes import sizes_of
from opcase.judge.measure.weak_steps import weak_steps

# The noise is made this small, and its effect is scaled up again. So it tips nothing over a
# threshold, which jumps.py looks for separately, and it is still far above float64's own.
_SLIGHT = 2.0**-30
_SLIGHT_IF_WIDE = 2.0**-44
# If so slight a noise moves an output by this share of its largest value, the reference may be
# random, lose precision, or be at an exact tie.
_SUSPICIOUS = 2.0**-27
# Enough to give every intermediate other low bits, and little enough to keep its size.
_OTHER_LOW_BITS = 2.0**-10

# Gives how far each element of each float output is off in one run, by the run's number.
Probe = Callable[..., Arrays]


class Sample(NamedTuple):
    """What some runs show of the errors in one output."""

    # Each element's standard error.
    deviations: Placed
    # By how much the error of the whole output varies from run to run, as a share of it.
    chance: float


@remembered
def sampled(oracle: Oracle, probe: Probe, runs: int, *arguments: Any) -> dict[str, Sample]:
    """From the first `runs` runs, so that the answer is the same whichever kernel asked first."""
    found = {}
    for name, (squares, means) in _totals(oracle, probe, runs, *arguments).items():
        chance = np.std(means, ddof=1) / np.mean(means) if len(means) > 1 and any(means) else 0
        found[name] = Sample(sizes_of(oracle, name).deviations(squares, len(means)), float(chance))
    return found


@remembered
def _totals(
    oracle: Oracle, probe: Probe, runs: int, *arguments: Any
) -> dict[str, tuple[Placed, list[float]]]:
    """For each output: the sum of its squared relative errors, and each run's mean error."""
    done = runs // 2
    totals = dict(_totals(oracle, probe, done, *arguments)) if done else {}
    for run in range(done, runs):
        for name, errors in probe(oracle, run, *arguments).items():
            if neutral.size(errors):
                shares = sizes_of(oracle, name).relative(errors)
                squares, means = totals.get(name, (0.0, []))
                mean = float(namespace(shares).mean(shares))
                totals[name] = squares + shares * shares, [*means, mean]
    return totals


def rounding_errors(oracle: Oracle, run: int, roundings: Roundings, is_lossy: bool) -> Arrays:
    """A reference that computes in float32 would not feel a slight noise, and gets it in full."""
    gain = _SLIGHT / roundings.narrow.roundoff if roundings.narrow else _SLIGHT_IF_WIDE / FLOAT32
    gain = 1 if is_lossy else gain
    coordinates = None
    if not roundings.narrow:
        (coordinates := _coordinates(oracle, is_lossy)).start_run()
    weak = weak_steps(oracle) if roundings.weak_steps else None
    outputs = oracle.run(
        _inputs(oracle, run, roundings, gain),
        _params(oracle, run, gain),
        disturbance=Noise(roundings, run, gain, coordinates, weak),
        narrow_inputs=roundings.narrow_inputs,
    ) or oracle.run(oracle.jittered(gain * WIDE_ERROR, run))
    moves = oracle.distances(outputs)
    steep = [name for name, each in moves.items() if _is_steep(oracle, name, each)]
    if steep and not is_lossy and loses_precision(oracle):
        return rounding_errors(oracle, run, roundings, is_lossy=True)
    return {
        name: _without_ties(oracle, name, each, gain) if name in steep else each / gain
        for name, each in moves.items()
    }


def _inputs(oracle: Oracle, run: int, roundings: Roundings, gain: float) -> Arrays:
    """Moving them reaches the steps that cannot be traced. Not every run does: it breaks ties."""
    if run % 2 and oracle.notes.is_opaque:
        if roundings.narrow is None:
            return oracle.jittered(gain * WIDE_ERROR, run)
        if roundings.inputs or (not roundings.steps and oracle.notes.has_left_the_trace):
            error = 2**0.5 * USUAL_ROUNDING * roundings.narrow.roundoff
            return oracle.jittered(gain * error, run, only=roundings.narrow_inputs)
    return oracle.copies()


def _params(oracle: Oracle, run: int, gain: float) -> dict[str, Any] | None:
    """An op without float inputs computes from its parameters. Witness: a_range_of_floats."""
    if oracle.floats:
        return None
    generator = random.Random(run)
    return {
        name: value * generator.gauss(1, gain * WIDE_ERROR) if isinstance(value, float) else value
        for name, value in oracle.params.items()
    }


@remembered
def _coordinates(oracle: Oracle, is_lossy: bool) -> Coordinates:
    kept = {length for values in oracle.exact.values() for length in values.shape}
    lengths = {length for values in oracle.inputs.values() for length in values.shape}
    return Coordinates(max(lengths - kept, default=1))


def _is_steep(oracle: Oracle, name: str, moves: Placed) -> bool:
    return neutral.largest(moves) > _SUSPICIOUS * sizes_of(oracle, name).peak


def _without_ties(oracle: Oracle, name: str, moves: Placed, gain: float) -> Placed:
    """The errors at their true size. One that is larger than all the data is an exact tie."""
    data = max(sizes_of(oracle, name).peak, oracle.largest_input)
    if neutral.largest(moves) > _SUSPICIOUS * data:
        oracle.check_repeatable()
    return namespace(moves).where(moves > gain * data, 0.0, moves / gain)


def float32_errors(oracle: Oracle, run: int) -> Arrays:
    """The reference's errors in float32, on inputs with all their low bits in use."""
    inputs = oracle.jittered(_OTHER_LOW_BITS, run, single=True)
    wide = oracle.differences(oracle.run({n: neutral.widened(x) for n, x in inputs.items()}))
    single = oracle.differences(oracle.run(inputs)) if wide else {}
    return {
        name: neutral.finite_or_zero(namespace(values).abs(values - wide[name]))
        for name, values in single.items()
    }
