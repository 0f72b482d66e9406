"""From a planned case to a problem that a kernel can be tried on."""

from dataclasses import replace

from opcase import schema
from opcase.arrays.dtypes import PARTS
from opcase.case.criteria import criteria_of
from opcase.case.draft import UNSTATED
from opcase.case.plan import Plan
from opcase.case.tensors import make_inputs, stored_outputs
from opcase.errors import CaseError, InvalidCall
from opcase.judge.problem import Problem
from opcase.ops.accuracy import Criterion
from opcase.ops.call import OwedRefusal
from opcase.ops.reference import Tensors
from opcase.options import Options, byte_size

# A rerun may hold a second set of tensors, and so needs this many times a plan's memory.
WITH_RERUNS = 2


def check_memory(plan: Plan, options: Options) -> None:
    if plan.memory > options.limits.usable_memory:
        tensors = plan.inputs | plan.outputs
        largest = max(tensors, key=lambda name: tensors[name].size)
        raise CaseError(
            f"the test would need about {byte_size(plan.memory)}, over the limit of "
            f"{byte_size(options.limits.usable_memory)} (--max-memory); "
            f"{largest} has shape {list(tensors[largest].shape)}",
            plan.draft.tensors.get(largest, UNSTATED).at,
        )


def problem_from_case(plan: Plan, options: Options) -> Problem:
    """With the values that the case states or draws."""
    problem = problem_with(plan, make_inputs(plan, options), options)
    return (
        problem if plan.draft.is_retyped else replace(problem, stored=stored_outputs(plan, options))
    )


def problem_with(plan: Plan, inputs: Tensors, options: Options) -> Problem:
    """With these values, to which the case's stored outputs do not apply."""
    criteria: dict[str, tuple[Criterion, ...]] = {}
    for name, tensor in plan.outputs.items():
        listed = plan.draft.outputs.get(name, UNSTATED)
        entry = listed.entry
        if entry is None or not entry.HasField("threshold_use") or entry.threshold_use:
            stated = criteria_of(plan.draft.node, entry, listed.at, tensor.dtype in PARTS)
            criteria[name] = () if plan.draft.is_retyped else stated
    ignored = plan.outputs.keys() - criteria.keys()
    return Problem(plan, inputs, criteria=criteria, ignored=ignored, device=options.device)


def expected_refusal(plan: Plan) -> OwedRefusal | None:
    """What the case says a kernel must refuse it with. Raises if it is invalid by accident."""
    node, reason = plan.draft.node, str(plan.fault or "")
    if node.HasField("expect_error"):
        status = schema.enum_name(node.expect_error, "status")
        return OwedRefusal(status, node.expect_error.message, reason)
    if plan.fault is None:
        return None
    if schema.enum_name(node, "on_invalid") != "REFUSE":
        raise InvalidCall(plan.op.name, plan.fault)
    return OwedRefusal(plan.fault.status, reason=reason)
