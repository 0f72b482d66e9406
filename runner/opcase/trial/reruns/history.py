"""Calls that are nearly the case's own: valid ones, on which a kernel must be right too.

They catch a kernel that ignores a size or a parameter, and a cache whose key is too short. A cache
that keeps its latest entry gets the case's call wrong right after a neighbour. One that keeps its
first entry gets the neighbour wrong, or raises on it.
"""

import itertools
from collections.abc import Iterator

from opcase.findings import Stage
from opcase.judge.variations import Neighbour
from opcase.trial.reruns.rerun import FirstCall, Rerun, Reruns

HISTORY = "history"
# Each may cost a compilation.
_NEIGHBOURS = 3
_MORE_NEIGHBOURS = 6


def _history(first: FirstCall) -> Iterator[Rerun]:
    # A plain function's neighbours differ in one setting, and have no new shape.
    has_more = first.rules.thorough or first.kernel.is_undeclared
    count = _MORE_NEIGHBOURS if has_more else _NEIGHBOURS
    if first.rules.is_derived or not first.affords_every_variation:
        count = 1 if first.has_turn(HISTORY) else 0
    first.needs_spare_memory()
    declining = first.kernel.how_to_decline(HISTORY)
    advice = f"does it cache something under too short a key? {declining}"
    found = first.variations.neighbours(first.kernel, first.lot(HISTORY))
    for neighbour in itertools.islice(found, count):
        is_taken = _judge_on(first, neighbour)
        yield Rerun(f"right after a call with {neighbour.difference}", advice=advice)
        # At sizes that a cache has not seen, and with the neighbour first, it shows its key.
        if not is_taken and (pair := neighbour.at_other_sizes()) and _judge_on(first, pair[0]):
            other, own = pair
            label = f"with {own.call.inputs_in_words()}, after a call with {other.difference}"
            yield Rerun(label, problem=own, call=own.call, advice=advice)


def _judge_on(first: FirstCall, neighbour: Neighbour) -> bool:
    """Raises Failure if the kernel is wrong. False if it does not take the call."""
    caller, problem = first.caller, neighbour.problem
    lines = [
        f"its inputs: {problem.call.inputs_in_words()}",
        "that call is valid: does the kernel ignore what differs, or cache under too short a key?",
        f"if it is meant for one shape or one parameter, {first.framework.narrowing};",
        first.kernel.how_to_decline(HISTORY),
    ]
    advice = "\n".join(lines[1::2] if first.kernel.is_undeclared else lines)
    with caller.at(Stage(HISTORY, f"on a call with {neighbour.difference}", advice)):
        is_alike = problem.call.spec == first.problem.call.spec and first.kernel.is_undeclared
        frame = first.frame if is_alike else caller.frame(problem.call)
        outputs = caller.offer(frame, problem)
        if outputs is not None:
            caller.judge(frame, problem, outputs)
    return outputs is not None


RERUNS: Reruns = {HISTORY: _history}
