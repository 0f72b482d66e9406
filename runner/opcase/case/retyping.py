"""Giving a case that names no dtype one that a kernel has."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from opcase.arrays.dtypes import widened
from opcase.case.draft import UNSTATED, Draft
from opcase.case.plan import Plan, make_plan
from opcase.case.tensors import make_inputs
from opcase.errors import CaseError
from opcase.ops.kernel import Kernel
from opcase.options import Options

# These hold bit patterns, which mean something else in another type.
_BITS = ("value_h", "path")
_MOST_TRIED = 64


def in_dtypes_of(kernels: Sequence[Kernel], plan: Plan, options: Options) -> Plan:
    """The nearest call that all the kernels take, or else the plan itself."""
    # A refusal that a valid call is owed may be for its very dtype.
    is_about_dtypes = plan.draft.mutation or (
        plan.draft.node.HasField("expect_error") and not plan.fault
    )
    limited = [kernel for kernel in kernels if kernel.dtypes or kernel.where]
    if is_about_dtypes or _take(limited, plan):
        return plan
    for draft in itertools.islice(_retyped(plan), _MOST_TRIED):
        try:
            other = make_plan(draft)
            is_alike = type(other.fault) is type(plan.fault)
            if is_alike and _take(limited, other) and _holds_data(other, plan, options):
                return other
        except CaseError:  # the case's values or sizes do not suit that type
            continue
    return plan


def _take(kernels: Sequence[Kernel], plan: Plan) -> bool:
    if plan.fault:  # its symbols may have no values, which a kernel's `where` needs
        tensors = (plan.inputs | plan.outputs).items()
        return all(k.takes_dtype(name, t.dtype) for k in kernels for name, t in tensors)
    return not any(kernel.rules_out(plan.spec, plan.scope) for kernel in kernels)


def _retyped(plan: Plan) -> Iterator[Draft]:
    """With other choices for the open dtype variables, the fewest changes first."""
    op, draft = plan.op, plan.draft
    named = set(draft.values)
    for name, declared in op.tensors.items():
        stated = draft.tensors.get(name, UNSTATED)
        is_pattern = stated.source in _BITS or (
            stated.source not in ("", "value_f", "random_data")
            and "float" in plan.scope.get(declared.dtype, "")
        )
        if stated.dtype or is_pattern:
            named.add(declared.dtype)
    open_variables = [name for name in op.dtypes if name not in named]
    for count in range(1, len(open_variables) + 1):
        for variables in itertools.combinations(open_variables, count):
            others = ([d for d in op.dtypes[v] if d != plan.scope[v]] for v in variables)
            for chosen in itertools.product(*others):
                changed = draft.copy()
                changed.values |= dict(zip(variables, chosen, strict=True))
                changed.is_retyped = True
                yield changed


def _holds_data(other: Plan, plan: Plan, options: Options) -> bool:
    """Whether the values that the case states stay finite in the other types."""
    stated = [name for name in other.inputs if other.draft.tensors.get(name, UNSTATED).source]
    if not stated or plan.memory > options.limits.usable_memory:
        return True

    def finite_count(each: Plan) -> int:
        inputs = make_inputs(each, options)
        return sum(int(np.isfinite(widened(inputs[name])).sum()) for name in stated)

    return finite_count(other) >= finite_count(plan)
