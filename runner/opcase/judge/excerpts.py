"""An eighth of a large call's rows, on which further runs of the reference are made.

The call itself is always compared in full. What the further runs show, such as how large honest
errors are or whether a kernel follows other data, shows as well in rows from all over the batch.
"""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opcase.arrays.neutral import Placed, agree_in_float64
from opcase.arrays.resident import Resident, placed_arrays
from opcase.arrays.slicing import Cut, Rows, likely_axes
from opcase.faults import is_out_of_memory

if TYPE_CHECKING:
    from opcase.judge.problem import Problem

# In a call with fewer elements, looking for an excerpt takes longer than it saves.
_FEWEST_ELEMENTS = 1 << 20
# An axis is divided into stretches, and one in so many is taken: an odd number, so that the rows
# do not all have the same place in a kernel's tiles.
_STRETCHES, _EVERY = 64, 9
_FEWEST_UNITS = 8
# Enough of an input's rows for the hard ones of a variant, and for ordinary ones between them.
_FEWEST_ROWS = 16
_MOST_TRIES = 8


class Excerpt(NamedTuple):
    """Rows of a call that the reference keeps apart from the others."""

    rows: Rows
    # The same op on those rows alone.
    problem: "Problem"

    def of(self, tensors: Mapping[str, Placed]) -> Resident:
        return Resident(self.rows.of(placed_arrays(tensors)))

    def in_variant(self, variant: "Problem", own: "Problem") -> "Excerpt":
        """The same rows of a problem that differs from the excerpt's own only in its floats."""
        given, before = placed_arrays(variant.inputs), placed_arrays(own.inputs)
        changed = {name: values for name, values in given.items() if values is not before[name]}
        inputs = Resident({**placed_arrays(self.problem.inputs), **self.rows.of(changed)})
        other = self.problem.with_inputs(inputs)
        return Excerpt(self.rows, other.as_variant_of(self.problem, is_extreme=variant.is_extreme))


def find_excerpt(whole: "Problem") -> Excerpt | None:
    """By experiment: on its rows alone, the reference must give what it gave for them before."""
    call = whole.call
    if call.elements < _FEWEST_ELEMENTS or whole.stored or not whole.compared:
        return None
    if call.op.random or call.op.has_many_forms:
        return None
    _ = whole.oracle.exact
    if call.op.is_for_one_call and whole.oracle.notes.may_use_pointers:  # no signature guards it
        return None
    for rows in itertools.islice(_likely_rows(whole), _MOST_TRIES):
        if (part := _on_rows(whole, rows)) and _agrees(part, rows.of(whole.oracle.exact)):
            part.oracle.reduced_products = whole.oracle.reduced_products
            return Excerpt(rows, part)
    return None


def _likely_rows(whole: "Problem") -> Iterator[Rows]:
    """Those that cut some input and every output."""
    inputs, outputs = placed_arrays(whole.inputs), whole.oracle.exact
    tensors, largest = {**outputs, **inputs}, max(outputs, key=lambda n: whole.outputs[n].size)
    for axes in likely_axes(tensors, [largest]):
        units = Cut(axes, {}).units(tensors)
        if units >= _FEWEST_UNITS and axes.keys() >= outputs.keys() and axes.keys() & inputs.keys():
            stretches = np.array_split(np.arange(units), min(units, _STRETCHES))
            rows = Rows(axes, units, np.concatenate(stretches[::-_EVERY][::-1]))
            cut = (rows.shape_of(n, inputs[n].shape) for n in whole.oracle.floats if n in axes)
            if all(len(shape) < 2 or math.prod(shape[:-1]) >= _FEWEST_ROWS for shape in cut):
                yield rows


def _on_rows(whole: "Problem", rows: Rows) -> "Problem | None":
    inputs = rows.of(placed_arrays(whole.beside_reference(whole.inputs)))
    shapes = {name: rows.shape_of(name, tensor.shape) for name, tensor in whole.outputs.items()}
    call = whole.call.reshaped(shapes | {name: tuple(x.shape) for name, x in inputs.items()})
    if call.fault:
        return None
    return replace(whole.with_inputs(Resident(inputs)), call=call, is_variant=True)


def _agrees(part: "Problem", expected: Mapping[str, Placed]) -> bool:
    """A wrong guess gives the reference tensors that do not go together, and is nobody's fault."""
    try:
        with warnings.catch_warnings(action="ignore"):
            is_valid = part.is_valid
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return is_valid and all(agree_in_float64(x, part.oracle.exact[n]) for n, x in expected.items())
