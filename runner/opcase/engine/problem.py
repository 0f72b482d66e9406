"""What a kernel is asked to compute. Files, sweeps, searches and Python callers all make these."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from opcase.call import float_state
from opcase.errors import CaseError, Refusal
from opcase.judge.oracle import Oracle
from opcase.judge.scores import Criterion
from opcase.ops.call import Call
from opcase.ops.dtypes import Array
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors, run_reference
from opcase.ops.spec import as_stored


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
    # Whether finite differences have confirmed the reference; None until they are tried.
    gradient_checked: bool | None = field(default=None, init=False)

    @cached_property
    def compared(self) -> list[str]:
        """The outputs whose values are checked."""
        outputs = self.call.outputs
        return [name for name in outputs if outputs[name].size and name not in self.ignored]

    @cached_property
    def oracle(self) -> Oracle:
        # With no reference back to this problem, its tensors are freed as soon as it is dropped.
        return Oracle(partial(_reference, self.call, self.invalid), self.call.params, self.inputs)

    def expected(self) -> dict[str, Array]:
        return {
            name: self.stored[name] if name in self.stored else self.oracle.expected[name]
            for name in self.compared
        }

    def with_inputs(self, inputs: Tensors) -> "Problem":
        """The same call on other values, to which the stored outputs do not apply."""
        return Problem(
            self.call, inputs, criteria=self.criteria, ignored=self.ignored, invalid=self.invalid
        )

    def with_some_inputs(self, changed: Tensors) -> "Problem":
        inputs = self.complete(changed) if self.complete else {**self.inputs, **changed}
        return self.with_inputs(inputs)

    @cached_property
    def with_other_data(self) -> "Problem | None":
        if self.draw_other_inputs is None:
            return None
        return self.with_inputs(self.draw_other_inputs())


def _reference(
    call: Call,
    invalid: Callable[[Refusal], Exception],
    params: Mapping[str, Any],
    inputs: dict[str, Array],
) -> dict[str, Array]:
    try:
        outputs = run_reference(call.op, call.spec, params, inputs)
    except Refusal as refusal:
        raise invalid(refusal) from None
    finally:
        float_state.reset()  # the reference may have loaded a library that changes it
    return {name: as_stored(call.outputs[name], values) for name, values in outputs.items()}
