"""The terms whose sum is the error that an element may have. docs/verdict.md lists them too.

Each is a function of `Facts`. The lists at the end say which terms make up each level of rounding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.arrays.grid import Grid
from opcase.judge.measure.fan_in import LEAST_TERMS
from opcase.judge.standard import Tolerance
from opcase.ops.accuracy import FUSED, ONCE, STEPWISE

# A number that holds for every element, or a flat array with one for each.
Each = float | Array

FLOAT32 = 2.0**-24
# Not 2^-53: the reference errs too, and MKL's real FFT loses two digits at some lengths.
FLOAT64 = 2.0**-49
_TF32_TRUNCATION = 2.0**-10
# A looser threshold widens the bound no further, or zeros would pass.
_MOST_THRESHOLD = 0.03


class Facts(NamedTuple):
    """What is known of an output's elements. What has not been measured yet is at its least."""

    declared: Tolerance
    # u: the roundoff of the kernel's wide arithmetic.
    unit: float
    # The 16-bit type that its intermediates may have, if any.
    narrow: Grid | None
    # |r|, for the expected value r.
    size: Each = 0.0
    # m: a typical |r|, and R: the largest.
    typical: float = 0.0
    peak: float = 0.0
    # s: how far the element moves when the inputs move by their own size.
    slope: Each = 0.0
    # g: how errors add up over the terms behind the element.
    growth: Each = math.sqrt(LEAST_TERMS)
    # t: how far it moves when the reference's intermediates move by their own size.
    step_slope: Each = 0.0
    # e: the reference's error in float32, where nothing above explains it.
    unexplained: Each = 0.0
    # j: how far it jumps within a few roundings of the inputs.
    jump: Each = 0.0
    # d: its error when the reference's intermediates are rounded to `narrow`.
    step_error: Each = 0.0

    def at(self, where: slice | Array, size: Array) -> "Facts":
        """The facts of some of the elements."""
        values: list[Any] = [x[where] if isinstance(x, np.ndarray) else x for x in self]
        values[self._fields.index("size")] = size
        return Facts(*values)

    @property
    def capped_slope(self) -> Each:
        """For the wide terms: a steep element must not be allowed to be anything at all."""
        return np.minimum(self.slope, self.peak) if isinstance(self.slope, np.ndarray) else 0.0


Term = Callable[[Facts], Each]


def accumulation(facts: Facts) -> Each:
    """Every term of a sum is rounded, in any order. Sequential loops reach half of this."""
    return 8 * facts.unit * facts.growth * (facts.size + facts.slope)


def floor(facts: Facts) -> Each:
    """FFTs, Winograd and polynomials give a small element the error of a typical one."""
    return 64 * facts.unit * facts.typical


def underflow(facts: Facts) -> Each:
    """Hardware may flush what is below the smallest normal number to zero."""
    return 2.0**-1022 if facts.unit < FLOAT32 else 2.0**-126


def cancellation(facts: Facts) -> Each:
    """The formula loses digits, as 1 + erf(x) does, or computes its weights from coordinates."""
    return 8 * facts.unit * facts.step_slope


def unseen_cancellation(facts: Facts) -> Each:
    """The same in steps that cannot be traced. A float32 run is one sample of it, hence the 16."""
    return 16 * min(facts.unit / FLOAT32, 1) * facts.unexplained


def jump(facts: Facts) -> Each:
    """Rounding can put a value on the other side of a threshold."""
    return min(facts.unit / FLOAT32, 1) * facts.jump


def fused_rounding(facts: Facts) -> Each:
    """The result is rounded twice, and operands once more, as attention's weights are."""
    if facts.narrow is None:
        return 0.0
    rounded = 2 * facts.size + 4 * facts.capped_slope + facts.typical
    return facts.narrow.roundoff * rounded + facts.narrow.tiniest


def stepwise_rounding(facts: Facts) -> Each:
    """Every intermediate is rounded. A kernel's steps are not quite the reference's, hence 4."""
    return 4 * facts.step_error


def usual_rounding(facts: Facts) -> Each:
    """What the two terms above allow most elements, as against the unluckiest of them."""
    return facts.step_error + fused_rounding(facts) / 16


def declared_precision(facts: Facts) -> Each:
    """TF32 truncates the operands of a product; a 16-bit accumulator rounds every partial sum."""
    precision = facts.declared.precision
    if precision == "tf32":
        return _TF32_TRUNCATION * (2 * facts.size + 4 * facts.capped_slope)
    if precision in ("float16", "bfloat16"):
        grid = Grid.of(precision)
        rounded = facts.size + facts.capped_slope + facts.typical
        return facts.growth * (grid.roundoff * rounded + grid.tiniest)
    return 0.0


def declared_threshold(facts: Facts) -> Each:
    """A case's threshold limits the average error, and the worst is a few times that."""
    relative = min(facts.declared.threshold, _MOST_THRESHOLD)
    absolute = min(facts.declared.absolute_threshold, facts.peak / 4)
    if not relative:
        return absolute
    return absolute + 5 * relative * (facts.size + facts.capped_slope + facts.typical)


def declared_extra(facts: Facts) -> Each:
    """The error of an approximate function, such as tanh.approx, as the kernel states it."""
    if not facts.declared.relative_extra:
        return facts.declared.absolute_extra
    return facts.declared.absolute_extra + facts.declared.relative_extra * facts.size


def declared_truncation(facts: Facts) -> Each:
    """Truncating errs by up to a whole unit in the last place, which is half a unit more."""
    if facts.narrow is None or not facts.declared.truncates:
        return 0.0
    return facts.narrow.roundoff * facts.size


ARITHMETIC: tuple[Term, ...] = (accumulation, floor, underflow, cancellation)
_WIDE = (*ARITHMETIC, unseen_cancellation, jump)
_DECLARED = (declared_precision, declared_threshold, declared_extra)
# The last rounding is no term at the level `once`: the bound measures from the edge of the code.
TERMS: dict[str, tuple[Term, ...]] = {
    ONCE: (*_WIDE, *_DECLARED),
    FUSED: (*_WIDE, *_DECLARED, fused_rounding, declared_truncation),
    STEPWISE: (*_WIDE, *_DECLARED, fused_rounding, declared_truncation, stepwise_rounding),
}
# The limit on the root mean square of the errors, for an output that needs the level stepwise.
USUAL_STEPWISE: tuple[Term, ...] = (*_WIDE, *_DECLARED, declared_truncation, usual_rounding)


def total(terms: tuple[Term, ...], facts: Facts) -> Array:
    shared, own = 0.0, None
    for term in terms:
        amount = term(facts)
        if not isinstance(amount, np.ndarray):
            shared += amount
        else:
            own = amount if own is None else own + amount
    return np.asarray(shared if own is None else own + shared)
