"""Checking a backward op's reference against finite differences of its forward op."""

from pathlib import Path

import numpy as np

from opcase import schema
from opcase.case.draft import Draft
from opcase.case.plan import Plan, make_plan
from opcase.case.rng import Rng
from opcase.case.tensors import make_inputs
from opcase.engine.subject import Subject
from opcase.errors import Failure, Refusal
from opcase.ops.declare import find_op
from opcase.ops.dtypes import Array, widened
from opcase.ops.reference import run_reference

MOST_ELEMENTS = 1 << 16
# The second is tried only on a mismatch, which a sharp bend within the first step can cause.
_STEPS = (1e-6, 1e-8)
_TOLERANCE = 1e-4


def check_gradient(subject: Subject) -> bool:
    """Raises Failure on a mismatch. False means that this case cannot tell."""
    plan = subject.plan
    forward = _forward_plan(plan)
    if forward.fault or not all(
        tensor.size for tensor in (forward.inputs | forward.outputs).values()
    ):
        return False
    shared = (subject.inputs.keys() & forward.inputs.keys()) - forward.outputs.keys()
    point = make_inputs(forward, Path(), subject.options, {n: subject.inputs[n] for n in shared})
    try:
        with np.errstate(all="ignore"):
            return _compare(subject, forward, point)
    except Refusal:
        return False


def _forward_plan(plan: Plan) -> Plan:
    op = find_op(plan.op.forward or "")
    draft = Draft(op, schema.node_class()(), seed=plan.draft.seed)
    draft.values = {name: value for name, value in plan.params.items() if name in op.params}
    for name, tensor in plan.spec.items():
        theirs = plan.op.gradients.get(name, name)
        if tensor and theirs in op.tensors:
            draft.change(
                theirs, shape=tensor.shape, dtype=tensor.dtype, layout=tensor.layout, present=True
            )
    return make_plan(draft)


def _compare(subject: Subject, forward: Plan, point: dict[str, Array]) -> bool:
    plan, rng = subject.plan, Rng("gradient")
    pairs = {name: theirs for name, theirs in plan.op.gradients.items() if plan.spec[name]}
    incoming = {theirs: name for name, theirs in pairs.items() if name in plan.inputs}
    results = {name: theirs for name, theirs in pairs.items() if name not in plan.inputs}

    def forward_at(direction: dict[str, Array], step: float) -> dict[str, Array]:
        moved = {name: widened(values) for name, values in point.items()}
        for name, change in direction.items():
            moved[name] += step * change
        return run_reference(forward.op, forward.spec, forward.params, moved)

    values = forward_at({}, 0)
    # An op with no incoming gradient differentiates the sum of its first output.
    weights = {
        name: np.isfinite(values[name])
        * (rng.normal(0, 1, values[name].shape) if incoming else 1.0)
        for name in incoming or list(values)[:1]
    }
    inputs = {name: {**subject.inputs, **point, **values}[name] for name in plan.inputs}
    inputs |= {name: weights[theirs] for theirs, name in incoming.items()}
    gradients = run_reference(
        plan.op, plan.spec, plan.params, {n: widened(x) for n, x in inputs.items()}
    )
    size = sum(np.abs(w * np.where(w != 0, values[name], 0)).sum() for name, w in weights.items())

    def slope(direction: dict[str, Array], step: float) -> float:
        moved = forward_at(direction, step)
        changes = (w * np.where(w != 0, moved[n] - values[n], 0) for n, w in weights.items())
        return float(sum(change.sum() for change in changes) / step)

    told = False
    for name, theirs in results.items():
        start = widened(point[theirs])
        # Steps relative to each value stay inside a domain such as x > 0.
        direction = {theirs: np.where(np.isfinite(start), start, 0) * rng.normal(0, 1, start.shape)}
        terms = gradients[name] * direction[theirs]
        claimed = float(terms.sum())
        for step in _STEPS:
            ahead, behind = slope(direction, step), slope(direction, -step)
            measured = (ahead + behind) / 2
            allowed = _TOLERANCE * np.abs(terms).sum() + 1e-13 * size / step
            # Slopes that differ on the two sides mean a kink, where any between them is right.
            if not abs(measured - claimed) > allowed + abs(ahead - behind):
                break
        else:
            raise Failure(
                "gradient",
                f"the reference of {plan.op.name} is not the gradient of {forward.op.name}: "
                f"along a random direction {name} gives {claimed:.9g}, "
                f"and finite differences {measured:.9g}",
            )
        told |= bool(np.isfinite(measured - claimed))
    return told
