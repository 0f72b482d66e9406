"""What a kernel is asked to compute. Files, sweeps, searches and Python callers all make these."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from opcase.call import float_state
from opcase.errors import CaseError, Refusal
from opcase.faults import IfValid
from opcase.judge.oracle import Oracle
from opcase.judge.scores import Criterion
from opcase.ops.adapters import own_random_state
from opcase.ops.adapters.base import Arithmetic
from opcase.ops.call import Call
from opcase.ops.dtypes import Array, name_of
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors, exact_masks, run_reference
from opcase.ops.spec import TensorSpec, as_stored
from opcase.options import HOST


def _not_a_valid_call(refusal: Refusal) -> Exception:
    return CaseError(f"the op refuses these inputs: {refusal}")


class Neighbour(NamedTuple):
    """A valid call that is nearly a problem's own."""

    problem: "Problem"
    # How it differs, as in "a call with ...".
    difference: str
    # Makes the same neighbour and the problem itself, both with one axis longer.
    at_other_sizes: Callable[[], "tuple[Neighbour, Problem] | None"] = lambda: None


@dataclass(eq=False)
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
    # Makes other values that are as valid as `inputs`.
    draw_other_inputs: Callable[[], Tensors] | None = None
    # The inputs whose values nobody chose, so that any value of their type may be valid.
    open_inputs: Sequence[str] = ()
    # Gives all inputs for new values of some. Others may be derived from those.
    complete: Callable[[Tensors], Tensors] | None = None
    # Makes calls that a kernel declares, and that it might take for this one.
    # The number says which to begin with.
    neighbours: Callable[[Kernel, int], Iterable[Neighbour]] = lambda kernel, lot: ()
    # For a backward op: makes a problem of its forward op, on the inputs that the two share.
    make_forward: Callable[[], "Problem | None"] | None = None
    # Makes the error to raise if the reference refuses the inputs.
    invalid: Callable[[Refusal], Exception] = _not_a_valid_call
    # Where a PyTorch or JAX reference runs.
    device: str = HOST
    # For a random op: what the global generators start from when the reference runs.
    seed: int = 0
    # Whether finite differences have confirmed the reference; None until they are tried.
    gradient_checked: bool | None = field(default=None, init=False)

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        """The call's, with the sizes that depend on the data."""
        outputs = dict(self.call.outputs)
        for name in outputs.keys() & self.call.op.open_outputs:
            values = self.stored[name] if name in self.stored else self.oracle.expected[name]
            outputs[name] = replace(outputs[name], shape=values.shape)
        return outputs

    @cached_property
    def compared(self) -> list[str]:
        """The outputs whose values are checked."""
        return [name for name, t in self.outputs.items() if t.size and name not in self.ignored]

    @cached_property
    def oracle(self) -> Oracle:
        # With no reference back to this problem, its tensors are freed as soon as it is dropped.
        reference = partial(
            _reference, self.call, self.inputs, self.invalid, self.device, self.seed
        )
        op, dtypes = self.call.op, (name_of(values.dtype) for values in self.inputs.values())
        is_exact = op.is_exact_in_float32(dtypes)
        return Oracle(reference, self.call.params, self.inputs, op.is_as_written, is_exact)

    def expected(self) -> dict[str, Array]:
        return {
            name: self.stored[name] if name in self.stored else self.oracle.expected[name]
            for name in self.compared
        }

    @cached_property
    def is_valid(self) -> bool:
        """Whether the reference takes these inputs. For a problem that no case asks for."""
        with IfValid():
            return self.oracle.expected is not None
        return False

    def with_inputs(self, inputs: Tensors) -> "Problem":
        """The same call on other values, to which the stored outputs do not apply."""
        return Problem(
            self.call,
            inputs,
            criteria=self.criteria,
            ignored=self.ignored,
            invalid=self.invalid,
            device=self.device,
        )

    def with_moved_inputs(self, moved: Tensors) -> "Problem":
        """The same call on values near its own, of which the op's exact ones stay as they are."""
        return self.with_inputs(_pinned(self.call, self.inputs, moved))

    def reseeded(self, number: int) -> "Problem":
        """For a random op: the same call, with a seed that is so much larger."""
        problem, name = self.with_inputs(self.inputs), self.call.op.random
        problem.seed = number
        if isinstance(name, str) and name in self.inputs:
            values = self.inputs[name].copy()
            values.reshape(-1)[:1] += np.array(number).astype(values.dtype)
            problem.inputs = {**self.inputs, name: values}
        elif isinstance(name, str) and name in self.call.params:
            seed = {name: self.call.params[name] + number}
            problem.call = replace(self.call, params=self.call.params | seed)
        return problem

    def with_some_inputs(self, changed: Tensors) -> "Problem":
        inputs = self.complete(changed) if self.complete else {**self.inputs, **changed}
        return self.with_inputs(inputs)

    @cached_property
    def with_other_data(self) -> "Problem | None":
        """None if there is no other data that the reference takes."""
        with IfValid():
            other = self.draw_other_inputs and self.with_inputs(self.draw_other_inputs())
            return other if other and other.is_valid else None
        return None


def _pinned(call: Call, own: Tensors, moved: Tensors) -> dict[str, Array]:
    pinned = dict(moved)
    for name, mask in exact_masks(call.op, call.spec).items():
        pinned[name] = np.where(mask, own[name].astype(moved[name].dtype), moved[name])
    return pinned


def _reference(
    call: Call,
    own_inputs: Tensors,
    invalid: Callable[[Refusal], Exception],
    device: str,
    seed: int,
    params: Mapping[str, Any],
    inputs: dict[str, Array],
    how: Arithmetic,
) -> dict[str, Array]:
    if call.op.exact:
        inputs = _pinned(call, own_inputs, inputs)
        params = {n: call.params[n] if n in call.op.exact else x for n, x in params.items()}
    try:
        with own_random_state(seed) if call.op.random else nullcontext():
            outputs = run_reference(call.op, call.spec, params, inputs, how._replace(device=device))
    except Refusal as refusal:
        raise invalid(refusal) from None
    finally:
        float_state.reset()  # the reference may have loaded a library that changes it
    return {name: as_stored(call.outputs[name], values) for name, values in outputs.items()}
