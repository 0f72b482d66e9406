"""The tests of `opcase guards`: mutations of a default call that suits the kernel."""

import itertools
from collections.abc import Iterator
from functools import cache

from opcase import schema
from opcase.case.draft import Draft
from opcase.case.guards import mutated_plans
from opcase.case.plan import Plan, make_plan
from opcase.errors import CaseError
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op

VALID = "valid"


def default_drafts(op: Op) -> Iterator[Draft]:
    """The op's default call with each choice of dtypes, first with its optional inputs."""
    for with_optional in (True, False):
        for chosen in [(), *itertools.product(*op.dtypes.values())]:
            dtypes = dict(zip(op.dtypes, chosen, strict=False))
            draft = Draft(op, schema.node_class()(), values=dtypes)
            for name, declared in op.inputs.items():
                if with_optional and declared.optional:
                    draft.change(name, present=True)
            yield draft


def _valid_plan(kernel: Kernel) -> Plan:
    for draft in default_drafts(kernel.op):
        draft.values |= {name: values[0] for name, values in kernel.params.items()}
        if kernel.layouts:
            for name, tags in kernel.op.layouts.items():
                shared = (tag for tag in tags if tag in kernel.layouts)
                draft.change(name, layout=next(shared, None))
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
    valid = _valid_plan(kernel)
    visible = [name for name in valid.inputs | valid.outputs if kernel.sees(name)]
    return {VALID: valid} | mutated_plans(valid, visible, kernel.keywords)
