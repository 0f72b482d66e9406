"""Refusal tests made from a signature: a valid call with one thing wrong at a time."""

import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opcase import schema
from opcase.case.draft import Draft
from opcase.case.plan import Plan, make_plan
from opcase.case.tensors import make_inputs
from opcase.errors import CaseError
from opcase.ops.dtypes import INTEGERS, Array, narrowed, widened
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op
from opcase.options import Options

VALID = "valid"


def default_drafts(op: Op) -> Iterator[Draft]:
    """The op's default call with each choice of dtypes, first with its optional inputs."""
    for with_optional in (True, False):
        for chosen in [(), *itertools.product(*op.dtypes.values())]:
            draft = Draft(
                op, schema.node_class()(), values=dict(zip(op.dtypes, chosen, strict=False))
            )
            for name, declared in op.inputs.items():
                if with_optional and declared.optional:
                    draft.change(name, present=True)
            yield draft


def valid_plan(kernel: Kernel) -> Plan:
    for draft in default_drafts(kernel.op):
        draft.values |= {name: values[0] for name, values in kernel.params.items()}
        for name, tags in kernel.op.layouts.items() if kernel.layouts else ():
            draft.change(name, layout=next((tag for tag in tags if tag in kernel.layouts), None))
        plan = make_plan(draft)
        if not plan.fault and not kernel.rules_out(plan.spec, plan.scope):
            return plan
    raise CaseError(
        f"no default call of {kernel.op.name} suits both the op and the kernel; "
        "give the op `defaults` that do"
    )


@cache
def guard_plans(kernel: Kernel) -> dict[str, Plan]:
    """By name. The valid call is among them, so that a kernel that refuses all does not pass."""
    valid = valid_plan(kernel)
    plans = {VALID: valid}
    for name, draft in _mutations(valid, kernel):
        try:
            if name not in plans and (plan := make_plan(draft)).fault:
                plans[name] = plan
        except CaseError:
            continue
    return plans


def guard_inputs(plan: Plan, kernel: Kernel, options: Options) -> dict[str, Array]:
    """The valid call's values, so that nothing else is wrong."""
    valid = make_inputs(guard_plans(kernel)[VALID], Path(), options)
    return {
        name: narrowed(np.resize(widened(valid[name]) if name in valid else 0, t.shape), t.dtype)
        for name, t in plan.inputs.items()
    }


def _mutations(valid: Plan, kernel: Kernel) -> Iterator[tuple[str, Draft]]:
    # A kernel that never sees its outputs' descriptions cannot find fault with them.
    visible = valid.inputs | (valid.outputs if kernel.sees_outputs else {})
    base = Draft(valid.op, valid.draft.node, values=dict(valid.params))
    for name, tensor in visible.items():
        base.change(
            name, shape=tensor.shape, dtype=tensor.dtype, layout=tensor.layout, present=True
        )

    def changed(name: str, **facts: Any) -> Draft:
        draft = base.copy()
        draft.change(name, **facts)
        return draft

    for name, tensor in visible.items():
        if valid.aliases.get(name, name) != name:
            continue
        shape = tensor.shape
        foreign = ("float32", "complex128") if tensor.dtype in INTEGERS else ("int32", "uint16")
        for dtype in foreign:
            yield f"{name}_dtype", changed(name, dtype=dtype)
        for dtype in valid.op.dtypes.get(valid.op.tensors[name].dtype, ()):
            yield f"{name}_mixed_dtype", changed(name, dtype=dtype)
        yield f"{name}_rank_up", changed(name, shape=(*shape, 1))
        yield f"{name}_rank_down", changed(name, shape=shape[:-1])
        for axis, step in itertools.product(range(len(shape)), (1, 2)):
            grown = (*shape[:axis], shape[axis] + step, *shape[axis + 1 :])
            yield f"{name}_dim{axis}", changed(name, shape=grown)
    for name in kernel.keywords:
        for label, value in _odd_values(valid, name):
            draft = base.copy()
            draft.values[name] = value
            yield f"{name}_{label}", draft


def _odd_values(valid: Plan, name: str) -> Iterator[tuple[str, Any]]:
    param = valid.op.params.get(name)
    # A kernel may do more than its op implements.
    if param is None or param.kind is bool or name in valid.op.unsupported:
        return
    for choice in param.choices if not param.is_list else ():
        yield str(choice).lower(), choice
    if param.kind in (int, float) and not param.choices:
        current = valid.params[name]
        for label, number in (("negative", -100), ("zero", 0), ("large", 100)):
            value = param.kind(number)
            yield label, (value, *(current or ())[1:]) if param.is_list else value
        if param.is_list:
            yield "too_long", (param.kind(1),) * 9
