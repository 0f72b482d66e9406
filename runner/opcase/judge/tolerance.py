"""What a kernel or a case declares about its accuracy."""

from typing import NamedTuple

from opcase.ops.dtypes import float_limits
from opcase.ops.kernel import ROUNDINGS

ONCE, FUSED, STEPWISE = ROUNDINGS


class Tolerance(NamedTuple):
    """The declarations that apply to one output."""

    precision: str | None = None
    rtol: float | None = None
    atol: float | None = None
    # The loosest of the case's relative criteria, and its absolute one.
    threshold: float = 0.0
    absolute_threshold: float = 0.0
    # The loosest level that passes.
    rounding: str = STEPWISE
    truncates: bool = False
    extra_rtol: float = 0.0
    extra_atol: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether rtol and atol replace the derived bound."""
        return self.rtol is not None or self.atol is not None

    def roundoff(self, dtype: str) -> float:
        """The relative error of one operation, for an op's invariants."""
        roundoff = float_limits(dtype)[0] * (2 if self.truncates else 1)
        if self.precision:
            roundoff = max(roundoff, float_limits(self.precision.replace("tf32", "float16"))[0])
        return max(roundoff, self.rtol or 0, self.extra_rtol, self.threshold / 16)
