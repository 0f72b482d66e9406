"""Reasons to doubt a verdict: a bound so wide that a pass says little, or a lossy reference."""

import numpy as np

from opcase.arrays.dtypes import Array, widened
from opcase.judge import terms
from opcase.judge.bound import Bound, Fit
from opcase.judge.measure import fan_in, probes
from opcase.judge.measure.evidence import COUNTED
from opcase.judge.measure.lossy import loses_precision
from opcase.judge.measure.oracle import Oracle
from opcase.judge.standard import Tolerance
from opcase.ops.accuracy import STEPWISE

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


def looseness(bound: Bound, fit: Fit) -> float | None:
    """The allowance as a share of the values, if it is so large that a pass says little.

    What the kernel or the case declares is its author's choice, and is not counted.
    """
    evidence, oracle, stage = bound.evidence, bound.evidence.oracle, fit.stage
    if not stage.growth and _has_long_alike_sums(oracle, evidence.flat.size):
        stage = COUNTED
    if evidence.declared.is_plain or not stage.growth or oracle.elements < _FEWEST:
        return None
    if evidence.peak <= terms.FLOAT32 * oracle.largest_input:
        return None  # the values are zero, of which any allowance is a large share
    with np.errstate(all="ignore"):
        sizes = np.abs(evidence.flat)
        kept = np.flatnonzero(sizes <= evidence.grid.largest)
        facts = evidence.facts(stage, stepwise=fit.level == STEPWISE).at(kept, sizes[kept])
        allowed = terms.total(terms.TERMS[fit.level], facts._replace(declared=Tolerance()))
        share = float(allowed.sum() / sizes[kept].sum())
    roundoff = evidence.narrow.roundoff if evidence.narrow else 0.0
    return share if max(_LOOSE_SHARE, _LOOSE_ROUNDINGS * roundoff) < share < np.inf else None


def _has_long_alike_sums(oracle: Oracle, sums: int) -> bool:
    longest = max((values.size for values in oracle.inputs.values()), default=0)
    return longest >= _LONG_SUM * sums and fan_in.alike_share(oracle) > _MOSTLY_ALIKE


def has_lossy_reference(bound: Bound, fit: Fit) -> bool:
    """Finding out costs runs, so it is done on a near miss or if the values look rounded."""
    evidence = bound.evidence
    if evidence.is_stored:
        return False
    is_narrow = evidence.expected.dtype in (np.float32, np.complex64)
    is_suspect = fit.stage.formula_runs or is_narrow or (fit.margin > 0 and evidence.is_float32)
    return bool(is_suspect) and loses_precision(evidence.oracle)


def is_within_lossy_error(bound: Bound, got: Array, wrong: Array) -> bool:
    """Whether the wrong elements miss by so little that a lossy reference may be what is wrong."""
    evidence = bound.evidence
    with np.errstate(all="ignore"):
        errors = np.abs(widened(got) - bound.expected)[wrong]
    scale = max(evidence.peak, _LOSSY_ERROR * evidence.oracle.largest_input)
    return bool((errors <= _LOSSY_ERROR * scale).all())


def are_at_jumps(bound: Bound, got: Array, wrong: Array) -> bool:
    """Whether the slightest change of the inputs moves each wrong element as far as it is off."""
    evidence = bound.evidence
    if evidence.is_stored or evidence.oracle.elements > _MOST_PROBED:
        return False
    jumps = probes.largest(evidence.oracle, probes.exact_jumps, 4).get(evidence.name)
    if jumps is None:
        return False
    with np.errstate(all="ignore"):
        errors = np.abs(widened(got) - bound.expected)[wrong]
        return bool((np.abs(jumps[wrong.reshape(-1)] - errors) < errors / 16).all())
