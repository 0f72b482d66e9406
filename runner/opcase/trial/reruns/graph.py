"""Capturing the call as a graph, and replaying that with new values in the same buffers.

A replay repeats only the device's work. So it shows a kernel whose host code keeps some state, or
reads its inputs, on every call.
"""

from collections.abc import Iterator

from opcase.errors import Refusal
from opcase.findings import Failure, Stage, failure
from opcase.trial.reruns.rerun import FRESH, CannotRun, FirstCall, Rerun, Reruns
from opcase.trial.reruns.spot_check import spot_check

_GRAPH = "graph"


def _graph(first: FirstCall) -> Iterator[Rerun]:
    problem, kernel, caller = first.problem, first.kernel, first.caller
    op = problem.call.op
    if not (first.frame.device.offers("capture") and first.framework.stream):
        return
    # Work on another stream is not recorded. The others depend on the host by right.
    if not first.allows("stream") or op.random or op.gradients_of or op.open_outputs:
        return
    if not (kernel.capturable or first.has_turn(_GRAPH)):
        return
    if reason := first.frame.why_not_capturable():
        raise CannotRun(reason)
    first.needs_spare_memory()
    advice = f"a replay runs none of the host's code; {kernel.how_to_decline(_GRAPH)}"
    try:
        with caller.at(Stage(_GRAPH, "on the capture of a graph")):
            frame = caller.frame(problem.call)
            replay = caller.capture(frame, problem)
    except (Failure, Refusal) as error:
        if isinstance(error, Failure) and error.finding.cause != "exception":
            raise
        detail = error.finding.detail if isinstance(error, Failure) else str(error)
        reason = f"the kernel cannot be captured: {detail.splitlines()[0]}"
        if kernel.capturable:
            raise failure("exception", f"{reason}, and declares that it can be") from None
        raise CannotRun(reason) from None
    other = first.variations.other_data() if first.allows(FRESH) else None
    for number, each in (("first", other or problem), ("second", problem)):
        with caller.at(Stage(_GRAPH, f"on the {number} replay of a captured graph", advice)):
            outputs = caller.replay(replay, each)
            if each is problem and not problem.differing(first.outputs, outputs):
                continue
            checker = caller.checker.for_problem(each)
            try:
                if not spot_check(checker, caller.checker, outputs).is_final:
                    checker.judge(outputs, frame.unwritten)
            except Failure:
                if each is problem or first.variations.are_other_values_owed():
                    raise
    yield from ()


RERUNS: Reruns = {_GRAPH: _graph}
