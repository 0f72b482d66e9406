"""Reasons to doubt a verdict: a bound so wide that a pass says little, or a lossy reference."""

import itertools
import math

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.neutral import Placed, namespace
from opcase.judge.allowance import Effort
from opcase.judge.bound import MOST_WORST, Bound, Fit
from opcase.judge.measure import jumps
from opcase.judge.measure.growth import alike_share
from opcase.judge.measure.lossy import loses_precision
from opcase.judge.measure.noise import FLOAT32
from opcase.judge.measure.oracle import Oracle

# An allowance of this share of the values, and this many of their roundings, checks little.
_LOOSE_SHARE = 0.05
_LOOSE_ROUNDINGS = 64
# A call with fewer elements is an edge case, whose values may cancel by right.
_FEWEST = 64
# A sum of this many alike terms has a loose bound, even if the kernel did not need it.
_LONG_SUM = 1 << 21
_MOSTLY_ALIKE = 0.25
# An error under this share of the largest value may be a lossy reference's own.
_LOSSY_ERROR = 2.0**-10
# In a larger case, a hint is not worth more runs of the reference.
_MOST_PROBED = 1 << 20
_TOUCHES = 2
_SAMPLE = 1 << 9


def looseness(bound: Bound, fit: Fit) -> float | None:
    """The allowance as a share of the values, if it is so large that a pass says little.

    What the kernel or the case declares is its author's choice, and is not counted.
    """
    allowance, oracle, effort = bound.allowance, bound.allowance.oracle, fit.effort
    if not effort.sums and _has_long_alike_sums(oracle, neutral.size(allowance.sizes.flat)):
        effort = Effort(runs=4, sums=True)
    if allowance.declared.is_plain or not effort.is_sampled or oracle.elements < _FEWEST:
        return None
    deviations = neutral.sample(allowance.measured(fit.level, effort).deviations, _SAMPLE)
    sizes = np.abs(neutral.sample(allowance.sizes.flat, _SAMPLE))
    kept = sizes <= allowance.grid.largest
    limit = min(bound.most_rms(fit._replace(effort=effort)), MOST_WORST)
    with np.errstate(all="ignore"):
        share = float(limit * deviations[kept].sum() / sizes[kept].sum())
    roundoff = allowance.narrow.roundoff if allowance.narrow and allowance.is_narrow else 0.0
    if not max(_LOOSE_SHARE, _LOOSE_ROUNDINGS * roundoff) < share < math.inf:
        return None
    # Of values that are zero, any allowance is a large share.
    return share if allowance.sizes.peak > FLOAT32 * oracle.largest_input else None


def _has_long_alike_sums(oracle: Oracle, sums: int) -> bool:
    longest = max(oracle.sizes.values(), default=0)
    return longest >= _LONG_SUM * sums and alike_share(oracle) > _MOSTLY_ALIKE


def has_lossy_reference(bound: Bound, fit: Fit) -> bool:
    """Finding out costs runs, so it is done after a miss, or if the values look rounded."""
    allowance, oracle = bound.allowance, bound.allowance.oracle
    if allowance.is_stored or not oracle.notes.is_opaque:
        return False
    is_narrow = neutral.dtype_name(oracle.exact[allowance.name]) in ("float32", "complex64")
    is_suspect = fit.effort.is_lossy or is_narrow or (fit.margin > 0 and allowance.is_float32)
    return is_suspect and loses_precision(oracle)


def is_within_lossy_error(bound: Bound, errors: Placed) -> bool:
    """Whether the wrong elements miss by so little that a lossy reference may be what is wrong."""
    allowance = bound.allowance
    scale = max(allowance.sizes.peak, _LOSSY_ERROR * allowance.oracle.largest_input)
    return neutral.largest(errors) <= _LOSSY_ERROR * scale


def are_at_jumps(bound: Bound, errors: Placed, wrong: Placed) -> bool:
    """Whether the slightest change of the inputs moves each wrong element as far as it is off."""
    allowance, oracle, xp = bound.allowance, bound.allowance.oracle, namespace(errors)
    if allowance.is_stored or not oracle.notes.has_thresholds or oracle.elements > _MOST_PROBED:
        return False
    if allowance.sizes.distinct > _FEWEST and neutral.size(errors) > neutral.size(wrong) / 2:
        return False
    is_explained = xp.zeros_like(errors) != 0
    for pair, sign in itertools.product(range(_TOUCHES), (1, -1)):
        moves = oracle.distances(jumps.on_touched_inputs(oracle, pair, sign)).get(allowance.name)
        if moves is not None:
            is_explained |= xp.abs(moves[wrong.reshape(-1)] - errors) < errors / 16
    return bool(xp.all(is_explained))


def padding_around(oracle: Oracle, got: Placed, expected: Placed, wrong: Placed) -> str:
    """The mask that calls every wrong element padding, if the reference does not clear those."""
    xp = namespace(wrong)
    for name, mask in oracle.placed_inputs.items():
        if name in oracle.floats or mask.ndim < 2 or mask.shape != wrong.shape[: mask.ndim]:
            continue
        is_hit = xp.any(wrong.reshape(*mask.shape, -1), axis=-1)
        if neutral.largest(neutral.as_floats(mask)) == 1 and not xp.any(is_hit & (mask != 0)):
            is_arbitrary = (expected[wrong] != 0) & xp.isfinite(neutral.as_floats(got)[wrong])
            return name if xp.all(is_arbitrary) else ""
    return ""
