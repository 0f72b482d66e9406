"""Integers that come from floats, where a rounding error can tip the result either way."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from opcase.judge.oracle import Oracle
from opcase.ops.dtypes import Array, bits, name_of, narrowed

# A few roundings of float32, and a step so small that only an exact tie feels it.
_ROUNDING, _TOUCH = 2.0**-21, 2.0**-44
_ROUNDING_PAIRS, _TOUCH_PAIRS = 6, 2


class Ties:
    def __init__(self, oracle: Oracle, name: str, got: Array) -> None:
        self._oracle, self._name, self._got = oracle, name, got

    def rounded_otherwise(self) -> Array:
        """Where the value is the reference's in float32, or on inputs a few roundings away."""
        right = self._given_by([self._oracle.single])
        if right.all():
            return right
        near = self._given_by(self._oracle.either_side(_ROUNDING, _ROUNDING_PAIRS))
        return np.asarray(right | near & ~self.exact)

    @cached_property
    def exact(self) -> Array:
        """Where the value is the other side of an exact tie, which the op's rule decides."""
        return self._given_by(self._oracle.either_side(_TOUCH, _TOUCH_PAIRS))

    def _given_by(self, runs: Iterable[dict[str, Array]]) -> Array:
        found, dtype = np.zeros(self._got.shape, bool), name_of(self._got.dtype)
        for outputs in runs:
            if self._name in outputs:
                found |= bits(self._got) == bits(narrowed(outputs[self._name], dtype))
        return found
