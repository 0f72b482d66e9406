"""Calls that are nearly the case's own, to catch a cache whose key is too short.

A cache that keeps its latest entry gets the case's call wrong right after a neighbour. One that
keeps its first entry gets the neighbour wrong instead, but so does a kernel that merely lacks such
calls. The two are told apart at sizes that the cache has not seen, with the neighbour first.
"""

import itertools
from collections.abc import Iterator

from opcase.engine.problem import Neighbour, Problem
from opcase.engine.reruns.rerun import FirstCall, Rerun, Reruns
from opcase.findings import Stage

HISTORY = "history"
# Each may cost a compilation.
_NEIGHBOURS = 3
_THOROUGH_NEIGHBOURS = 6


def _history(first: FirstCall) -> Iterator[Rerun]:
    count = _THOROUGH_NEIGHBOURS if first.rules.thorough else _NEIGHBOURS
    if not first.affords_every_variation:
        count = 1 if first.has_turn(HISTORY) else 0
    advice = "does it cache something under too short a key? " + first.kernel.how_to_decline(
        HISTORY
    )
    found = first.problem.neighbours(first.kernel, first.lot(HISTORY))
    for neighbour in itertools.islice(found, count):
        is_right = _is_right_on(first, neighbour.problem, neighbour.difference)
        yield Rerun(f"right after a call with {neighbour.difference}", advice=advice)
        if not is_right:
            yield from _in_the_other_order(first, neighbour, advice)
        if is_right is False:
            first.caller.result.warn(
                f"the kernel is wrong on a call with {neighbour.difference}, which no case asks "
                "for; add such a case, or declare that the kernel does not take it"
            )


def _is_right_on(first: FirstCall, problem: Problem, difference: str) -> bool | None:
    """None if the kernel gives no outputs."""
    stage = Stage(HISTORY, f"on a call with {difference}, which no case asks for", is_judged=False)
    outputs = first.caller.try_call(stage, first.caller.frame(problem.call), problem)
    return None if outputs is None else first.caller.is_right(_alike(first, problem), outputs)


def _alike(first: FirstCall, problem: Problem) -> Problem:
    """Held to no more than the case is."""
    problem.criteria, problem.ignored = first.problem.criteria, first.problem.ignored
    return problem


def _in_the_other_order(first: FirstCall, neighbour: Neighbour, advice: str) -> Iterator[Rerun]:
    if pair := neighbour.at_other_sizes():
        other, own = pair
        if _is_right_on(first, other.problem, other.difference):
            label = f"with {own.call.inputs_in_words()}, after a call with {other.difference}"
            yield Rerun(label, problem=_alike(first, own), call=own.call, advice=advice)


RERUNS: Reruns = {HISTORY: _history}
