"""Checking a backward op's reference against finite differences of its forward op."""

from contextlib import suppress

import numpy as np

from opcase.arrays.dtypes import Array, widened
from opcase.arrays.rng import Rng
from opcase.errors import Refusal
from opcase.findings import failure
from opcase.judge.problem import Problem
from opcase.judge.variations import Variations
from opcase.ops.call import Call
from opcase.ops.reference import Tensors, run_reference

_MOST_ELEMENTS = 1 << 16
# The second is tried only on a mismatch, which a sharp bend within the first step can cause.
_STEPS = (1e-6, 1e-8)
_TOLERANCE = 1e-4


def check_gradient(variations: Variations) -> bool:
    """Raises Failure on a mismatch. False means that this problem cannot tell."""
    problem = variations.problem
    learnt = problem.oracle.learnt  # the backends of one case need the check only once
    if check_gradient not in learnt:
        forward = variations.forward() if problem.call.elements <= _MOST_ELEMENTS else None
        is_checked = False
        with suppress(Refusal), np.errstate(all="ignore"):
            is_checked = forward is not None and _compare(problem, forward.call, forward.inputs)
        learnt[check_gradient] = is_checked
    return bool(learnt[check_gradient])


def _compare(problem: Problem, forward: Call, point: Tensors) -> bool:
    call, rng = problem.call, Rng("gradient")
    pairs = {name: theirs for name, theirs in call.op.gradients.items() if call.spec[name]}
    incoming = {theirs: name for name, theirs in pairs.items() if name in call.inputs}
    results = {name: theirs for name, theirs in pairs.items() if name not in call.inputs}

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
    inputs = {name: {**problem.inputs, **point, **values}[name] for name in call.inputs}
    inputs |= {name: weights[theirs] for theirs, name in incoming.items()}
    gradients = run_reference(
        call.op, call.spec, call.params, {n: widened(x) for n, x in inputs.items()}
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
            raise failure(
                "gradient",
                f"the reference of {call.op.name} is not the gradient of {forward.op.name}: "
                f"along a random direction {name} gives {claimed:.9g}, "
                f"and finite differences {measured:.9g}",
                tensor=name,
            )
        told |= bool(np.isfinite(measured - claimed))
    return told
