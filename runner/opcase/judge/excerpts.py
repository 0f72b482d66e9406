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

from opcase.arrays.neutral import Placed, agree_in_float64
from opcase.arrays.resident import Resident, placed_arrays
from opcase.arrays.slicing import Cut, Rows, likely_axes
from opcase.faults import is_out_of_memory
from opcase.judge.bound import Bound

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

    def agrees_with(self, whole: Mapping[str, Placed]) -> bool:
        """Whether the reference gives for its rows alone what these outputs of the whole have."""
        if not self.problem.is_valid:
            return False
        alone = self.problem.oracle.exact
        return all(agree_in_float64(values, alone[n]) for n, values in self.rows.of(whole).items())

    def of_output(self, bound: Bound, got: Placed) -> tuple[Bound, Placed]:
        """A float output's bound, on the terms of the whole, and its values."""
        name, terms = bound.allowance.name, bound.allowance.declared
        own = Bound(self.problem.oracle, name, self.problem.outputs[name].dtype, terms, None)
        return own, self.rows.taken(name, got)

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
    exact = whole.oracle.exact
    if call.op.is_for_one_call and whole.oracle.notes.may_use_pointers:  # no signature guards it
        return None
    largest = max(exact, key=lambda name: whole.outputs[name].size)
    tries = itertools.islice(_likely_rows(whole, largest), _MOST_TRIES)
    for _, of_one_axis in itertools.groupby(tries, lambda rows: rows.axes[largest]):
        # The guesses differ in the inputs that they cut. The first that runs decides the axis.
        found = next(filter(None, (_if_valid(whole, rows) for rows in of_one_axis)), None)
        if found and found.agrees_with(exact):
            found.problem.oracle.reduced_products = whole.oracle.reduced_products
            return found
    return None


def _likely_rows(whole: "Problem", largest: str) -> Iterator[Rows]:
    tensors = {**whole.oracle.exact, **placed_arrays(whole.inputs)}
    for axes in likely_axes(tensors, [largest]):
        units = Cut(axes, {}).units(tensors)
        if units >= _FEWEST_UNITS and _cuts_every_output(whole, axes, largest):
            rows = Rows(axes, units, _stretches(units))
            cut = [rows.shape_of(n, tensors[n].shape) for n in whole.oracle.floats if n in axes]
            has_rows = all(len(s) < 2 or math.prod(s[:-1]) >= _FEWEST_ROWS for s in cut)
            if has_rows and axes.keys() & whole.inputs.keys():
                yield rows


def _stretches(units: int) -> list[range]:
    """The last is among them, since that is where a tile is not full."""
    count = min(units, _STRETCHES)
    chosen = range((count - 1) % _EVERY, count, _EVERY)
    return [range(units * at // count, units * (at + 1) // count) for at in chosen]


def _cuts_every_output(whole: "Problem", axes: dict[str, int], largest: str) -> bool:
    """A shorter one with fewer axes is a weight's gradient, whose length only happens to divide."""
    lead = whole.outputs[largest].shape
    return all(
        name in axes and (len(t.shape) == len(lead) or t.shape[axes[name]] == lead[axes[largest]])
        for name, t in whole.outputs.items()
    )


def _if_valid(whole: "Problem", rows: Rows) -> Excerpt | None:
    """A wrong guess gives the reference tensors that do not go together, and is nobody's fault."""
    inputs = rows.of(placed_arrays(whole.beside_reference(whole.inputs)))
    shapes = {name: rows.shape_of(name, tensor.shape) for name, tensor in whole.outputs.items()}
    call = whole.call.reshaped(shapes | {name: tuple(x.shape) for name, x in inputs.items()})
    part = replace(whole.with_inputs(Resident(inputs)), call=call, is_variant=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            return Excerpt(rows, part) if not call.fault and part.is_valid else None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return None
