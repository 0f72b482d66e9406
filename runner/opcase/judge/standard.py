"""What outputs are held to."""

from dataclasses import dataclass, field
from typing import cast

from opcase.arrays.dtypes import float_limits
from opcase.ops.accuracy import STEPWISE, Accuracy, Criterion


@dataclass(frozen=True)
class Standard:
    """The checks to make of a call's values, and what the case says about this one kernel."""

    # The names of the checks that are switched off.
    unchecked: frozenset[str] = frozenset()
    # These take the place of the problem's criteria, and of what the kernel declares.
    criteria: tuple[Criterion, ...] | None = None
    accuracy: Accuracy = field(default_factory=Accuracy)
    # Whether to report DIFF1 to DIFF3 even where they are no criteria.
    all_scores: bool = False
    # Whether to find the tightest level of rounding that a narrow output meets, which takes runs.
    reports_levels: bool = True
    # Whether to add the checks that are slow, or that not every right kernel is built for.
    thorough: bool = False

    def checks(self, name: str) -> bool:
        return name not in self.unchecked


@dataclass(frozen=True, kw_only=True, eq=False)
class Tolerance(Accuracy):
    """The accuracy of one output, and what the case's criteria add to it."""

    # The loosest of the relative criteria, and the absolute one.
    threshold: float = 0.0
    absolute_threshold: float = 0.0
    # Whether an exact tie may go either way.
    has_free_ties: bool = False

    @property
    def level(self) -> str:
        """The loosest level of rounding that passes."""
        return self.rounding or STEPWISE

    @property
    def relative_extra(self) -> float:
        return cast(float, self.extra_rtol or 0.0)

    @property
    def absolute_extra(self) -> float:
        return cast(float, self.extra_atol or 0.0)

    def roundoff(self, dtype: str) -> float:
        """The relative error of one operation, for an op's invariants."""
        roundoff = float_limits(dtype)[0] * (2 if self.truncates else 1)
        if self.precision:
            roundoff = max(roundoff, float_limits(self.precision.replace("tf32", "float16"))[0])
        return max(roundoff, self.rtol or 0, self.relative_extra, self.threshold / 16)
