"""From a planned case to a problem for the engine."""

from collections.abc import Callable
from functools import partial

from opcase import schema
from opcase.case.criteria import criteria_of
from opcase.case.draft import UNSTATED, Draft
from opcase.case.plan import Plan, make_plan
from opcase.case.tensors import make_inputs, other_inputs, stored_outputs
from opcase.derived.neighbours import neighbours
from opcase.engine.problem import Problem
from opcase.engine.rules import OwedRefusal
from opcase.errors import CaseError, Refusal
from opcase.judge.scores import Criterion
from opcase.ops.declare import find_op
from opcase.ops.dtypes import PARTS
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
    if not plan.draft.is_retyped:
        problem.stored = stored_outputs(plan, options)
    return problem


def problem_with(plan: Plan, inputs: Tensors, options: Options) -> Problem:
    """With these values, to which the case's stored outputs do not apply."""
    criteria: dict[str, tuple[Criterion, ...]] = {}
    for name, tensor in plan.outputs.items():
        listed = plan.draft.outputs.get(name, UNSTATED)
        entry = listed.entry
        if entry is None or not entry.HasField("threshold_use") or entry.threshold_use:
            stated = criteria_of(plan.draft.node, entry, listed.at, tensor.dtype in PARTS)
            criteria[name] = () if plan.draft.is_retyped else stated
    make_forward: Callable[[], Problem | None] | None = None
    if plan.op.forward:
        make_forward = partial(_forward_problem, plan, inputs, options)
    return Problem(
        plan,
        inputs,
        criteria=criteria,
        ignored=plan.outputs.keys() - criteria.keys(),
        draw_other_inputs=partial(other_inputs, plan, inputs, options),
        open_inputs=[name for name in plan.inputs if _is_open(plan, name)],
        complete=partial(_completed, plan, inputs, options),
        neighbours=partial(neighbours, plan, inputs, options),
        make_forward=make_forward,
        invalid=partial(invalid_case, plan),
        device=options.device,
    )


def _is_open(plan: Plan, name: str) -> bool:
    """Whether neither the case nor the op says anything about an input's values."""
    is_shared = name in (*plan.shared_inputs, *plan.shared_inputs.values())
    is_supplied = name in plan.op.data or name in plan.op.dims_of
    return not (is_shared or is_supplied or plan.draft.tensors.get(name, UNSTATED).source)


def _completed(plan: Plan, inputs: Tensors, options: Options, changed: Tensors) -> Tensors:
    kept = {name: values for name, values in inputs.items() if not plan.op.derives(name)}
    return make_inputs(plan, options, {**kept, **changed})


def _forward_problem(backward: Plan, inputs: Tensors, options: Options) -> Problem | None:
    """None where the forward call would be invalid or empty."""
    op = find_op(backward.op.forward or "")
    draft = Draft(op, schema.node_class()(), seed=backward.draft.seed)
    draft.values = {name: value for name, value in backward.params.items() if name in op.params}
    for name, tensor in backward.spec.items():
        theirs = backward.op.gradients.get(name, name)
        if tensor and theirs in op.tensors:
            draft.change(
                theirs, shape=tensor.shape, dtype=tensor.dtype, layout=tensor.layout, present=True
            )
    plan = make_plan(draft)
    if plan.fault or not all(tensor.size for tensor in (plan.inputs | plan.outputs).values()):
        return None
    shared = {n: x for n, x in inputs.items() if n in plan.inputs and n not in plan.outputs}
    return Problem(plan, make_inputs(plan, options, shared))


def expected_refusal(plan: Plan) -> OwedRefusal | None:
    """What the case says a kernel must refuse it with. Raises if it is invalid by accident."""
    node, reason = plan.draft.node, str(plan.fault or "")
    if node.HasField("expect_error"):
        status = schema.enum_name(node.expect_error, "status")
        return OwedRefusal(status, node.expect_error.message, reason)
    if plan.fault is None:
        return None
    if schema.enum_name(node, "on_invalid") != "REFUSE":
        raise invalid_case(plan, plan.fault)
    return OwedRefusal(plan.fault.status, reason=reason)


def invalid_case(plan: Plan, refusal: Refusal) -> CaseError:
    # A refusal tends to start with the tensor at fault, whose line is then the one to show.
    named = plan.draft.tensors.get(str(refusal).partition(" ")[0], UNSTATED)
    return CaseError(
        f"the case is not a valid call of {plan.op.name}: {refusal}\n"
        f"If the kernel should refuse it, add: expect_error {{ status: {refusal.status} }}",
        named.at,
    )
