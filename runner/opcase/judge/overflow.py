"""Which elements are right although they, or their expected values, are out of range."""

from dataclasses import dataclass

import numpy as np

from opcase.arrays.disturbance import Disturbance, Kind, Step
from opcase.arrays.dtypes import PACKED, Array, float_limits
from opcase.arrays.neutral import Placed, are_same_special, clipped, is_complex, namespace, plain
from opcase.judge.measure.oracle import Oracle, on_host, remembered

_CLOSE = 1e-3
# Wider than the error of a float32 exp near its overflow.
_EDGE_OF_OVERFLOW = 2.0**-12
# These stand in for what float64 cannot hold, and leave room for a sum of them.
_HUGE, _TINY = 2.0**960, 2.0**-960


@dataclass
class Overflow:
    """The rules for one output's infinities, NaN and saturated values."""

    oracle: Oracle
    name: str
    # The output's dtype; for a complex one, that of its parts.
    part: str
    is_stored: bool
    # Whether a finite value has passed because the reference has none to compare it with.
    has_unjudged: bool = False

    def excuses(self, got: Array, expected: Array, index: Array, allowed: Array) -> Array:
        """The arguments are the values at `index` of the flat output."""
        largest = float_limits(self.part)[2]
        excused = are_same_special(got, expected)
        too_large = np.abs(expected) + np.nan_to_num(allowed) > largest
        if got.dtype.kind == "c":
            excused |= too_large & ~np.isfinite(got)
        else:
            excused |= too_large & np.isinf(got) & (got * expected > 0)
        if self.part.startswith("float8"):  # conversions to these saturate, or give NaN
            saturated = (np.abs(got) == largest) & (got * expected > 0)
            excused |= too_large & (saturated | np.isnan(got) & (self.part != "float8_e5m2"))
        if self.part == "float8_e8m0fnu":  # it has neither a sign nor zero, and NaN stands in
            excused |= (expected <= 0) & np.isnan(got)
        if self.part in PACKED:  # these saturate, and have no code for NaN
            excused |= too_large & (np.abs(got) == largest) & (got * expected > 0)
            excused |= np.isnan(expected)
        if self.part != "float64" and not excused.all():
            excused |= self._as_in_float32(self.oracle.single, got, expected, index)
            for edge in _at_the_edge(self.oracle) if (~excused & np.isinf(got)).any() else ():
                excused |= np.isinf(got) & self._as_in_float32(edge, got, expected, index)
        is_open = ~excused & np.isfinite(got) & ~np.isfinite(expected)
        if is_open.any() and not self.is_stored:
            is_open &= self._only_overflows_on_the_way(index, min(largest, _HUGE**0.25))
            self.has_unjudged |= bool(is_open.any())
            excused |= is_open
        return np.asarray(excused)

    def _as_in_float32(
        self, single: dict[str, Array], got: Array, expected: Array, index: Array
    ) -> Array:
        """Witness: an_overflow_in_float32."""
        if self.name not in single:
            return np.zeros(got.shape, bool)
        theirs = single[self.name].reshape(-1)[index]
        signed = np.isinf(got) & (np.real(got) * np.real(expected) > 0)
        same = are_same_special(got, theirs)
        excused = ~np.isfinite(theirs) & np.isfinite(expected) & (same | signed)
        if self.is_stored:  # where the reference has no finite answer, the stored one decides
            true = self.oracle.expected[self.name].reshape(-1)[index]
            return np.asarray(excused & np.isfinite(true))
        # An overflow on the way can also leave float32 with a finite value.
        close = np.isfinite(theirs) & (np.abs(got - theirs) <= _CLOSE * np.abs(theirs))
        out_of_range = ~(np.abs(expected) <= float_limits("float32")[2])
        return np.asarray(excused | out_of_range & (same | close))

    def _only_overflows_on_the_way(self, index: Array, largest: float) -> Array:
        """Whether the result is in range if no step can leave it. Witness: a_stable_softplus."""
        values = _saturated(self.oracle).get(self.name)
        if values is None:
            return np.zeros(index.shape, bool)
        return np.asarray(np.abs(values.reshape(-1)[index]) <= largest)


@remembered
def _at_the_edge(oracle: Oracle) -> list[dict[str, Array]]:
    """float32 runs on slightly larger and smaller inputs."""
    runs = []
    for factor in (1 + _EDGE_OF_OVERFLOW, 1 - _EDGE_OF_OVERFLOW):
        inputs = oracle.copies(single=True)
        for name in oracle.floats:
            inputs[name] *= factor
        runs.append(on_host(oracle.run(inputs)))
    return runs


class _Saturation(Disturbance):
    """Keeps each step of finite operands finite, and an exponential above zero."""

    def change(self, result: Placed, step: Step) -> None:
        arrays = [plain(x) for x in step.operands if hasattr(x, "shape")]
        if is_complex(result) or step.kind not in (Kind.EXPONENTIAL, Kind.MULTIPLY, Kind.FUNCTION):
            return
        if not arrays or any(x.shape != result.shape for x in arrays):
            return
        xp = namespace(result)
        is_ordinary = xp.isfinite(arrays[0]) & (arrays[0] != 0)  # a pole is no overflow
        for other in arrays[1:]:
            is_ordinary &= xp.isfinite(other)
        least = _TINY if step.kind is Kind.EXPONENTIAL else -_HUGE
        result[...] = xp.where(is_ordinary, clipped(result, least, _HUGE), result)


@remembered
def _saturated(oracle: Oracle) -> dict[str, Array]:
    return on_host(oracle.run(oracle.copies(), disturbance=_Saturation()))
