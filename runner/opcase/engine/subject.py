"""A case with its data and its reference's results, which its backends and reruns share."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from opcase import schema
from opcase.case.criteria import Criterion, criteria_of
from opcase.case.draft import UNSTATED
from opcase.case.plan import Plan
from opcase.case.tensors import make_inputs, other_inputs, stored_outputs
from opcase.errors import CaseError, Refusal
from opcase.judge.oracle import Oracle
from opcase.ops.dtypes import PARTS, Array
from opcase.ops.reference import run_reference
from opcase.ops.spec import as_stored
from opcase.options import Options, byte_size


def check_memory(plan: Plan, options: Options) -> None:
    if plan.memory > options.limits.memory:
        tensors = plan.inputs | plan.outputs
        largest = max(tensors, key=lambda name: tensors[name].size)
        raise CaseError(
            f"the test would need about {byte_size(plan.memory)}, over the limit of "
            f"{byte_size(options.limits.memory)} (--max-memory); "
            f"{largest} has shape {list(tensors[largest].shape)}",
            plan.draft.tensors.get(largest, UNSTATED).at,
        )


class Subject:
    def __init__(
        self, plan: Plan, folder: Path, options: Options, inputs: dict[str, Array] | None = None
    ) -> None:
        """With `inputs`, what the case says about the values of its outputs does not apply."""
        self.plan, self.options = plan, options
        self.criteria: dict[str, tuple[Criterion, ...]] = {}
        # The outputs whose values are checked.
        self.compared: list[str] = []
        for name, tensor in plan.outputs.items():
            listed = plan.draft.outputs.get(name, UNSTATED)
            entry = listed.entry
            if entry is None or not entry.HasField("threshold_use") or entry.threshold_use:
                self.criteria[name] = criteria_of(
                    plan.draft.node, entry, listed.at, tensor.dtype in PARTS
                )
                self.compared += [name] if tensor.size else []
        self.inputs = make_inputs(plan, folder, options) if inputs is None else inputs
        self.stored = stored_outputs(plan, folder, options) if inputs is None else {}
        self.oracle = Oracle(partial(_reference, plan), plan.params, self.inputs)
        # Facts about the case alone, which the first backend finds for the others.
        self.notes: dict[str, Any] = {}

    def expected(self) -> dict[str, Array]:
        return {
            name: self.stored[name] if name in self.stored else self.oracle.expected[name]
            for name in self.compared
        }

    @cached_property
    def with_other_data(self) -> "Subject":
        inputs = other_inputs(self.plan, self.inputs, self.options)
        return Subject(self.plan, Path(), self.options, inputs)


def _reference(plan: Plan, params: Mapping[str, Any], inputs: dict[str, Array]) -> dict[str, Array]:
    try:
        outputs = run_reference(plan.op, plan.spec, params, inputs)
    except Refusal as refusal:
        raise invalid_case(plan, refusal) from None
    return {name: as_stored(plan.outputs[name], values) for name, values in outputs.items()}


def expected_refusal(plan: Plan) -> tuple[str, str] | None:
    """The status and words to refuse with. Raises for an invalid call that expects no refusal."""
    node = plan.draft.node
    if node.HasField("expect_error"):
        return schema.enum_name(node.expect_error, "status"), node.expect_error.message
    if plan.fault and schema.enum_name(node, "on_invalid") != "REFUSE":
        raise invalid_case(plan, plan.fault)
    return (plan.fault.status, "") if plan.fault else None


def invalid_case(plan: Plan, refusal: Refusal) -> CaseError:
    named = plan.draft.tensors.get(str(refusal).partition(" ")[0], UNSTATED)
    return CaseError(
        f"the case is not a valid call of {plan.op.name}: {refusal}\n"
        f"If the kernel should refuse it, add: expect_error {{ status: {refusal.status} }}",
        named.at,
    )
