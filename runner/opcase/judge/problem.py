"""What a kernel is asked to compute. Files, sweeps, searches and Python callers all make these."""

import math
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from opcase.arrays.adapters import own_random_state
from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.disturbance import Disturbance, TieBreak
from opcase.arrays.dtypes import INTEGERS, Array
from opcase.arrays.neutral import Placed, dtype_name, has_nan, like, same_bits, to_host
from opcase.arrays.resident import Resident, placed_arrays, updated
from opcase.arrays.slicing import Cut, Rows
from opcase.arrays.spec import TensorSpec, as_stored, overlaps
from opcase.errors import InvalidCall, Refusal
from opcase.faults import IfValid
from opcase.judge.excerpts import Excerpt, find_excerpt
from opcase.judge.measure.oracle import Arrays, Oracle
from opcase.judge.measure.sizes import peak_of
from opcase.native import float_state
from opcase.ops.accuracy import Criterion
from opcase.ops.call import Call
from opcase.ops.reference import (
    Tensors,
    adapter_for_reference,
    exact_masks,
    find_batch,
    run_in_place,
)
from opcase.options import HOST


@dataclass(frozen=True, eq=False)
class Problem:
    """A call with its values. It keeps what the reference gives, for every kernel and rerun."""

    call: Call
    inputs: Tensors
    # Outputs that are known, and take the place of the reference's.
    stored: Tensors = field(default_factory=dict)
    # Limits on an output's whole-tensor scores, on top of the bound on each element.
    criteria: Mapping[str, tuple[Criterion, ...]] = field(default_factory=dict)
    # The outputs whose values do not matter.
    ignored: Collection[str] = ()
    # Where a PyTorch or JAX reference runs.
    device: str = HOST
    # For a random op: what the global generators start from when the reference runs.
    seed: int = 0
    # How the reference's sorts order equal values, where they promise no order.
    tie_break: TieBreak | None = None
    # Whether opcase chose its values. An exact tie may then go either way, and the reference is
    # kept from an index that would stop its device.
    is_variant: bool = False
    # Whether they are at another scale or nearly equal, so that only a gross error counts.
    is_extreme: bool = False
    # A problem with the same call and values of the same kind, whose rounding errors are like its.
    sibling: "Problem | None" = None
    # Whether it is enough to judge the rows of the sibling's excerpt.
    is_spot_checked: bool = False

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        """The call's, with the sizes that depend on the data."""
        outputs = dict(self.call.outputs)
        for name in outputs.keys() & self.call.op.open_outputs:
            values = self.stored[name] if name in self.stored else self.oracle.exact[name]
            outputs[name] = replace(outputs[name], shape=tuple(values.shape))
        return outputs

    @cached_property
    def compared(self) -> list[str]:
        """The outputs whose values are checked."""
        return [name for name, t in self.outputs.items() if t.size and name not in self.ignored]

    @cached_property
    def oracle(self) -> Oracle:
        # With no reference back to this problem, its tensors are freed as soon as it is dropped.
        fixed = {"device": self.device, "tie_break": self.tie_break, "vets": self.is_variant}
        reference = partial(_reference, self.call, self.inputs, self.seed, fixed)
        op, inputs = self.call.op, placed_arrays(self.inputs)
        is_exact = op.is_exact_in_float32(map(dtype_name, inputs.values()))
        place = partial(adapter_for_reference(op, self.device).placed, device=self.device)
        oracle = Oracle(reference, self.call.params, inputs, place, op.is_as_written, is_exact)
        if (own := self.sibling) and own.call is self.call:
            oracle.notes = own.oracle.notes.for_other_values(self._differs_only_in_floats(own))
        return oracle

    @cached_property
    def excerpt(self) -> Excerpt | None:
        """Some of its rows that can stand for all, if it is large."""
        if (own := self.sibling) is None:
            return find_excerpt(self)
        if self.is_spot_checked and self._differs_only_in_floats(own) and own.excerpt:
            return own.excerpt.in_variant(self, own)
        return None

    @property
    def spot_checked_part(self) -> "Problem":
        """What the reference is shown first: the excerpt, or else all of it."""
        return self.excerpt.problem if self.excerpt else self

    @property
    def spot_checked_rows(self) -> Rows:
        """Those on which any variant of it is judged."""
        return self.excerpt.rows if self.excerpt else Rows()

    def _differs_only_in_floats(self, other: "Problem") -> bool:
        ours, theirs = placed_arrays(self.inputs), placed_arrays(other.inputs)
        integers = (name for name, tensor in self.call.inputs.items() if tensor.dtype in INTEGERS)
        return self.call is other.call and all(ours[name] is theirs[name] for name in integers)

    def run_reference(self) -> None:
        """Raises if it refuses the inputs. It is not run where all that counts is stored."""
        if any(name not in self.stored for name in self.compared):
            _ = self.oracle.exact

    def placed_expected(self) -> Arrays:
        """As `expected`, each where it lies."""
        return {
            name: self.stored[name] if name in self.stored else self.oracle.exact[name]
            for name in self.compared
        }

    def beside_reference(self, inputs: Tensors) -> Tensors:
        """Those that are its own come from the reference's device, so as to be uploaded once."""
        own, given = self.oracle.inputs, placed_arrays(inputs)
        placed = vars(self.oracle).get("placed_inputs", {})
        names = [name for name in placed if given.get(name) is own[name]]
        kept = {n: placed[n] for n in names if dtype_name(placed[n]) == self.oracle.dtypes[n]}
        return updated(inputs, kept)

    def expected(self) -> dict[str, Array]:
        return {
            name: self.stored[name] if name in self.stored else self.oracle.expected[name]
            for name in self.compared
        }

    @cached_property
    def is_valid(self) -> bool:
        """Whether the reference takes these inputs. For a problem that no case asks for."""
        with IfValid():
            return self.oracle.exact is not None
        return False

    @cached_property
    def has_nan(self) -> bool:
        """Whether the reference gives any."""
        odd = (name for name in self.compared if not peak_of(self.oracle, name) < math.inf)
        return any(has_nan(self.oracle.exact[name]) for name in odd)

    def batch_axes(self) -> Cut | None:
        """How its tensors are cut into rows that the reference keeps apart, if they can be."""
        call = self.call
        return find_batch(call.op, call.spec, call.params, self.oracle.placed_inputs, self.device)

    def differing(self, first: Tensors, second: Tensors) -> list[str]:
        """The outputs whose bits differ between two calls."""
        first, second = placed_arrays(first), placed_arrays(second)
        return [name for name in self.compared if not same_bits(first[name], second[name])]

    def may_stand_in_for(self, own: "Problem") -> bool:
        """For a problem that no case asks for: nothing is owed where the reference fails."""
        return self.is_valid and (not self.has_nan or own.has_nan)

    def with_inputs(self, inputs: Tensors) -> "Problem":
        """The same call on other values, to which the stored outputs do not apply."""
        return replace(self, inputs=inputs, stored={}, sibling=None)

    def as_variant_of(
        self, own: "Problem", *, is_extreme: bool = False, is_spot_checked: bool = False
    ) -> "Problem":
        return replace(
            self,
            is_variant=True,
            sibling=own,
            is_extreme=is_extreme,
            is_spot_checked=is_spot_checked,
        )

    def with_stored(self, stored: Tensors) -> "Problem":
        """It shares this problem's runs of the reference."""
        other = replace(self, stored=stored)
        vars(other)["oracle"] = self.oracle
        return other

    def with_moved_inputs(self, moved: Tensors) -> "Problem":
        """The same call on values near its own, of which the op's exact ones stay as they are."""
        return self.with_inputs(Resident(_pinned(self.call, self.inputs, placed_arrays(moved))))

    def reseeded(self, number: int) -> "Problem":
        """For a random op: the same call, with a seed that is so much larger."""
        inputs, call, name = dict(self.inputs), self.call, self.call.op.random
        if isinstance(name, str) and name in inputs:
            values = inputs[name] = inputs[name].copy()
            values.reshape(-1)[:1] += np.array(number).astype(values.dtype)
        elif isinstance(name, str) and name in call.params:
            call = replace(call, params=call.params | {name: call.params[name] + number})
        return replace(self, call=call, inputs=inputs, stored={}, seed=number)


def _pinned(call: Call, own: Tensors, moved: Mapping[str, Placed]) -> Arrays:
    pinned = dict(moved)
    for name, mask in exact_masks(call.op, call.spec).items():
        values = to_host(moved[name])
        pinned[name] = like(np.where(mask, own[name].astype(values.dtype), values), moved[name])
    return pinned


def _reference(
    call: Call,
    own_inputs: Tensors,
    seed: int,
    fixed: Mapping[str, Any],
    params: Mapping[str, Any],
    inputs: Arrays,
    how: Arithmetic,
) -> Arrays:
    how = replace(how, **fixed)
    if how.tie_break and not how.disturbance:  # which has to know where the values come from
        narrow = [
            name for name, values in placed_arrays(own_inputs).items() if values.itemsize <= 2
        ]
        how = replace(how, disturbance=Disturbance(), narrow_inputs=narrow)
    if call.op.exact:
        inputs = _pinned(call, own_inputs, inputs)
        params = {n: call.params[n] if n in call.op.exact else x for n, x in params.items()}
    try:
        with own_random_state(seed) if call.op.random else nullcontext():
            outputs = run_in_place(call.op, call.spec, params, inputs, how)
    except Refusal as refusal:
        raise InvalidCall(call.op.name, refusal) from None
    finally:
        float_state.reset()  # the reference may have loaded a library that changes it
    for name, values in () if how.differentiate else outputs.items():
        if overlaps(call.outputs[name]):
            outputs[name] = like(as_stored(call.outputs[name], to_host(values)), values)
    return outputs
