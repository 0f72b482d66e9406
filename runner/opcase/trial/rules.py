"""What a kernel is held to, apart from the problem itself."""

import math
from dataclasses import dataclass

from opcase.errors import NotSupported, Skip
from opcase.judge.standard import Standard
from opcase.ops.call import Call, OwedRefusal
from opcase.ops.kernel import Kernel
from opcase.options import HOST, Limits


@dataclass(frozen=True)
class Rules(Standard):
    """How a kernel is to be called, beside the standard for its values."""

    device: str = HOST
    # A larger problem gets one variation of each rerun.
    rerun_elements: int = Limits.rerun_elements
    # So does one whose first call takes longer than this.
    rerun_seconds: float = math.inf
    # Whether there is room for a second set of the problem's tensors.
    has_spare_memory: bool = True
    # For one of many similar problems, which share the variations of each rerun: its number.
    turn: int | None = None
    # Whether it is one of an op's hundreds of derived tests, which need only a neighbour each.
    is_derived: bool = False
    # Whether NaN and infinities that the op does not list count only where they have a meaning.
    lenient_on_non_finite: bool = False
    refusal: OwedRefusal | None = None


def owed_refusal(call: Call, kernel: Kernel, rules: Rules) -> OwedRefusal | None:
    """None if the kernel owes outputs. Raises Skip if it has declared that it owes neither."""
    if rules.refusal:
        return rules.refusal
    if call.fault:
        return OwedRefusal(call.fault.status, reason=str(call.fault))
    if reason := kernel.cannot_be_given(call):
        raise Skip(reason)
    reason = kernel.rules_out(call.spec, call.scope)
    if not reason:
        return None
    if not kernel.guards:
        raise Skip(reason)
    return OwedRefusal(NotSupported.status, reason=reason)
