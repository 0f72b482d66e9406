"""What is learnt from a reference that also runs in the call's own dtypes, as model code does."""

from typing import Any

import numpy as np

from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import Array, name_of
from opcase.arrays.grid import Grid, narrow_type_among
from opcase.judge.measure.oracle import Oracle, Tensors, as_wide
from opcase.judge.measure.probes import remembered


class _NarrowSteps(Disturbance):
    """Spoils each step that gives 16 bits, to show which outputs come from one."""

    def __init__(self) -> None:
        self.dtypes: set[str] = set()

    def result(self, values: Array, addends: tuple[Any, ...]) -> Array:
        if values.itemsize != 2:
            return values
        self.dtypes.add(name_of(values.dtype))
        return np.asarray(as_wide(values) * 0.75).astype(values.dtype)


@remembered
def narrow_steps(oracle: Oracle, name: str) -> Grid | None:
    """For a wide output: the 16-bit type to which the reference itself rounds on the way there."""
    if not narrow_type_among(oracle.dtypes.values()):
        return None
    plain = oracle.as_written.get(name)
    if plain is None or plain.itemsize < 4:  # it is not written for these dtypes
        return None
    steps = _NarrowSteps()
    spoilt = oracle.run_as_written(steps).get(name)
    if spoilt is not None and np.array_equal(spoilt, plain, equal_nan=True):
        return None
    return narrow_type_among(steps.dtypes)


def own_errors(oracle: Oracle, run: int) -> Tensors:
    """The reference's own error, which is one way to round every step."""
    return oracle.distances(oracle.as_written)
