"""Asking an op about a kernel's outputs: its `accept` and its invariants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcase.arrays.dtypes import Array, narrowed
from opcase.errors import DeclarationError
from opcase.findings import failure
from opcase.judge.problem import Problem
from opcase.ops.hook import Hook
from opcase.ops.reference import Tensors, hook_array, hook_tensors


@dataclass
class OpHooks:
    """Calls the hooks of a problem's op with what they ask for."""

    problem: Problem
    roundoff: float
    # What the hooks get as `expected`, if not the reference's outputs in float64.
    expected: Tensors | None = None

    def _hook_scope(self, hook: Hook, outputs: Tensors) -> dict[str, Any]:
        problem, call = self.problem, self.problem.call
        wanted = [name for name in hook.names if name in call.op.inputs]
        scope = call.scope | hook_tensors(call.op, call.spec, problem.inputs, wanted)
        scope |= {
            "spec": call.spec,
            "out": hook_tensors(call.op, call.spec, outputs, call.op.outputs),
        }
        if "expected" in hook.names:
            expected = self.expected or problem.oracle.expected
            scope["expected"] = hook_tensors(call.op, call.spec, expected, call.op.outputs)
        return scope | {"roundoff": self.roundoff}

    def mask(self, name: str, hook: Hook, outputs: Tensors, keyword: str) -> Array:
        """What an output's `accept` or `unspecified` gives."""
        call = self.problem.call
        with np.errstate(all="ignore"):
            mask = _as_mask(hook(self._hook_scope(hook, outputs)), name, keyword)
        spec = call.spec | self.problem.outputs
        return np.array(hook_array(call.op, spec, name, mask, keyword), order="C")

    def unspecified(self, outputs: Tensors) -> dict[str, Array]:
        """For each compared output that has them, the elements that may hold anything."""
        hooks = self.problem.call.op.unspecified
        names = [name for name in self.problem.compared if name in hooks]
        return {name: self.mask(name, hooks[name], outputs, "unspecified") for name in names}

    def check(self, invariant: Hook, outputs: Tensors, warn: Callable[[str], None]) -> None:
        problem, tensors = self.problem, self.problem.outputs
        if any(tensor.size and name not in problem.compared for name, tensor in tensors.items()):
            return
        breach = self._breach(invariant, outputs)
        if not breach:
            return
        true = {n: narrowed(x, tensors[n].dtype) for n, x in problem.oracle.expected.items()}
        if not self._breach(invariant, true):
            raise failure("invariant", f"the invariant {invariant.name} does not hold{breach}")
        warn(
            f"the invariant {invariant.name} was not applied, "
            "since the reference's own outputs miss it too"
        )

    def _breach(self, invariant: Hook, outputs: Tensors) -> str:
        with np.errstate(all="ignore"):
            found = invariant(self._hook_scope(invariant, outputs))
            if found is None:
                return ""
            value, expected, allowed = np.broadcast_arrays(*found)
            wrong = ~(np.abs(value - expected) <= allowed) & (value != expected)
        if not wrong.any():
            return ""
        at = np.unravel_index(int(np.argmax(wrong)), wrong.shape)
        return (
            f" in {np.count_nonzero(wrong)} of {wrong.size} places\n"
            f"  first at {[int(i) for i in at]}: "
            f"got {value[at]:.9g}, expected {expected[at]:.9g}, allowed {allowed[at]:.3g}"
        )


def _as_mask(given: Any, output: str, keyword: str) -> Array:
    """Any other number would count as true, and a difference or a tolerance would accept all."""
    mask = np.asarray(False if given is None else given)
    is_zeros_and_ones = mask.dtype.kind in "iu" and np.isin(mask, (0, 1)).all()
    if mask.dtype != bool and not is_zeros_and_ones:
        raise DeclarationError(
            f"`{keyword}` gives {mask.dtype} for {output}, but must give a mask of elements, "
            "as a comparison does"
        )
    return mask.astype(bool)
