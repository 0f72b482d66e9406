"""What a kernel or a case declares about its accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

PRECISIONS = ("tf32", "float16", "bfloat16", "float32")
# The levels of rounding, tightest first.
ROUNDINGS = ONCE, FUSED, STEPWISE = ("once", "fused", "stepwise")


class Criterion(NamedTuple):
    """A limit on one of MLU-OPS' whole-tensor scores."""

    name: str
    threshold: float
    imaginary_threshold: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Accuracy:
    """`opcase.kernel` explains each field. None stands for "not stated"."""

    precision: str | None = None
    rtol: float | None = None
    atol: float | None = None
    rounding: str | None = None
    truncates: bool | None = None
    # A number, or numbers by output or by dtype, with "" for all other outputs.
    extra_rtol: float | Mapping[str, float] | None = None
    extra_atol: float | Mapping[str, float] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether rtol and atol replace the derived bound."""
        return self.rtol is not None or self.atol is not None

    def stated(self) -> dict[str, Any]:
        return {n: value for n in ACCURACY_FIELDS if (value := getattr(self, n)) is not None}

    def of_output(self, name: str, dtype: str) -> "Accuracy":
        """With a plain number for each extra error, if one applies to this output."""
        stated = self.stated()
        for field, value in stated.items():
            if isinstance(value, Mapping):
                stated[field] = next(
                    (value[key] for key in (name, dtype, "") if key in value), None
                )
        return Accuracy(**stated)

    def overridden_by(self, other: "Accuracy") -> "Accuracy":
        """rtol and atol make one tolerance, so they are replaced together."""
        plain: dict[str, Any] = {"rtol": other.rtol, "atol": other.atol} if other.is_plain else {}
        return Accuracy(**(self.stated() | other.stated() | plain))


ACCURACY_FIELDS = tuple(field.name for field in fields(Accuracy))
