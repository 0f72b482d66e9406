"""The error that a kernel or a case declares. It is taken off before rounding is judged."""

from typing import NamedTuple

from opcase.arrays.grid import Grid
from opcase.arrays.neutral import Placed
from opcase.judge.standard import Tolerance

_TF32_TRUNCATION = 2.0**-10
# A looser threshold widens the bound no further, or zeros would pass.
_MOST_THRESHOLD = 0.03


class Facts(NamedTuple):
    """What a declared error is in proportion to."""

    # |r|, for each expected value r.
    sizes: Placed
    # How far each element moves when the inputs move by their own size; at most the largest |r|.
    slopes: Placed | float
    # A typical |r|, and the largest.
    typical: float
    peak: float
    # How many roundings the additions behind an element come to.
    growth: float
    # The 16-bit type of the kernel's arithmetic, if any.
    narrow: Grid | None


def declares_error(declared: Tolerance) -> bool:
    extras = declared.relative_extra, declared.absolute_extra, declared.absolute_threshold
    return needs_slopes(declared) or any(extras) or bool(declared.truncates)


def needs_slopes(declared: Tolerance) -> bool:
    return bool(declared.threshold) or declared.precision in ("tf32", "float16", "bfloat16")


def declared_error(declared: Tolerance, facts: Facts) -> Placed:
    sizes, slopes = facts.sizes, facts.slopes
    error = declared.absolute_extra + declared.relative_extra * sizes
    if declared.precision == "tf32":  # which truncates the operands of a product
        error += _TF32_TRUNCATION * (2 * sizes + 4 * slopes)
    elif declared.precision in ("float16", "bfloat16"):  # an accumulator rounds every partial sum
        grid = Grid.of(declared.precision)
        error += facts.growth * (grid.roundoff * (sizes + slopes + facts.typical) + grid.tiniest)
    if declared.threshold:  # which limits the average error, and the worst is a few times that
        error += 5 * min(declared.threshold, _MOST_THRESHOLD) * (sizes + slopes + facts.typical)
    if declared.truncates and facts.narrow:  # a whole unit in the last place, and not half of one
        error += facts.narrow.roundoff * sizes
    return error + min(declared.absolute_threshold, facts.peak / 4)
