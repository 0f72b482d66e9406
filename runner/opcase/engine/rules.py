"""What a kernel is held to, apart from the problem itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opcase.errors import NotSupported, Refusal, Skip
from opcase.judge.scores import Criterion
from opcase.ops.call import Call
from opcase.ops.kernel import Kernel
from opcase.options import HOST, Limits


class OwedRefusal(NamedTuple):
    """The refusal that is the right answer to a call."""

    status: str
    # What its message must contain.
    words: str = ""
    # What is wrong with the call, where that is known.
    reason: str = ""
    # Whether the call is also outside the kernel's declaration, so that NOT_SUPPORTED is as right.
    may_be_unsupported: bool = False

    def is_met_by(self, refusal: Refusal) -> bool:
        if self.may_be_unsupported and refusal.status == NotSupported.status:
            return True
        return refusal.status == self.status and self.words in str(refusal)


@dataclass(frozen=True)
class Rules:
    """The checks to make, and what the case says about this one kernel."""

    device: str = HOST
    # The names of the checks that are switched off.
    unchecked: frozenset[str] = frozenset()
    # A larger problem gets one variation of each rerun.
    rerun_elements: int = Limits.rerun_elements
    # So does one whose first call takes longer than this.
    rerun_seconds: float = math.inf
    # Whether there is room for a second set of the problem's tensors.
    has_spare_memory: bool = True
    # For one of many similar problems, which share the variations of each rerun: its number.
    turn: int | None = None
    # Whether to add the reruns that are slow, or that not every right kernel is built for.
    thorough: bool = False
    # Whether NaN and infinities that the op does not list count only where they have a meaning.
    lenient_on_non_finite: bool = False
    # Whether to report DIFF1 to DIFF3 even where they are no criteria.
    all_scores: bool = False
    # For a call with no signature to say what else is valid. The kernel may then raise on a rerun.
    is_lone_call: bool = False
    refusal: OwedRefusal | None = None
    # These take the place of the problem's criteria, and of what the kernel declares.
    criteria: tuple[Criterion, ...] | None = None
    precision: str | None = None
    rtol: float | None = None
    atol: float | None = None
    rounding: str | None = None
    truncates: bool | None = None
    # By output or dtype, and under "" for all outputs.
    extra_rtol: Mapping[str, float] = field(default_factory=dict)
    extra_atol: Mapping[str, float] = field(default_factory=dict)

    def checks(self, name: str) -> bool:
        return name not in self.unchecked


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
