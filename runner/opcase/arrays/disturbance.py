"""Changing each step of a reference as it runs, to learn what its formula does with errors.

Moving the inputs shows how sensitive the op is. It does not show what the op's formula loses on
the way: 1 - tanh(x)² hardly depends on a large x, yet rounding tanh(x) destroys it. So each adapter
can watch a reference compute, and hand every arithmetic step to a `Disturbance`.

A whole sum is one step, so a narrow accumulator is never imitated. Only the steps that depend on a
followed input are disturbed. What is computed from positions or constants alone is an outsider.
"""

from collections.abc import Mapping
from typing import Any

from opcase.arrays.dtypes import Array


class Disturbance:
    """What happens to the floats of a traced run. This one leaves them alone."""

    def followed(self, dtypes: Mapping[str, str]) -> list[str]:
        """The inputs whose steps are disturbed, given the dtypes that the call has them in."""
        return list(dtypes)

    def input(self, values: Array) -> Array:
        """One of the op's inputs, before the run."""
        return values

    def constant(self, value: float) -> float:
        """A plain number that a step uses."""
        return value

    def outsider(self, values: Array) -> Array:
        """An array that a step uses, and that was computed outside the trace."""
        return values

    def divisor(self, values: Array) -> Array:
        """An array that a step divides by."""
        return values

    def result(self, values: Array, addends: tuple[Any, ...]) -> Array:
        """What a step gives. `addends` are its operands, if it adds or subtracts two."""
        return values
