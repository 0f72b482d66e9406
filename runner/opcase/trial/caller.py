"""Making one call of a kernel and judging its outputs, for the trial and its reruns."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np

from opcase.arrays.dtypes import PACKED, widened
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.arrays.packing import with_groups_reversed
from opcase.call.buffer import Placement
from opcase.call.conventions import frame_class
from opcase.call.frame import Frame
from opcase.errors import Refusal, Skip
from opcase.findings import Failure, Finding, Stage
from opcase.judge.checker import Checker, Scores
from opcase.judge.non_finite import meaningful_parts
from opcase.judge.problem import Problem
from opcase.ops.call import Call
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors
from opcase.options import HOST
from opcase.records import Result
from opcase.trial.rules import Rules

# Gives a call's outputs for its inputs.
Replay = Callable[[Tensors], Tensors]

_PLAIN = Placement()
_WRONG_ORDER = "packed in the wrong order: the first element has the lowest bits (the low nibble)"
_SOURCE_OF_NAN = Stage(words="on a call that looks for the source of NaN", is_judged=False)


class Observer:
    """Is told of each call of the kernel, to time it or to keep its tensors. This one is idle."""

    def call_starts(self, stage: Stage, problem: Problem, inputs: Tensors) -> None:
        pass

    def call_ends(self, outputs: Tensors) -> None:
        """There are no outputs after a refusal or a failure."""


def frame_for(
    kernel: Kernel,
    call: Call,
    rules: Rules,
    placement: Placement = _PLAIN,
    earlier: Frame | None = None,
) -> Frame:
    if reason := kernel.cannot_run_on(rules.device):
        raise Skip(reason)
    device = rules.device if kernel.uses_device else HOST
    return frame_class(kernel.framework)(kernel, call, device, placement, rules.unchecked, earlier)


def _run(run: Replay, inputs: Tensors) -> Tensors:
    return run(inputs)


@lru_cache(256)
def _under_its_name(stage: Stage) -> Callable[[Replay, Tensors], Tensors]:
    """A crash in the user's own process leaves only faulthandler's stack, which then says this."""
    name = "; ".join(filter(None, [f"the call {stage.words}".strip(), *stage.advice.splitlines()]))
    return FunctionType(_run.__code__.replace(co_name=name), {})


class Caller:
    """Each method raises Failure, and adds its warnings to the result."""

    def __init__(
        self, problem: Problem, kernel: Kernel, rules: Rules, observer: Observer, result: Result
    ) -> None:
        self.kernel, self.rules, self.result = kernel, rules, result
        self.checker = Checker(problem, rules, kernel, result.warn)
        self._observer, self._stage = observer, Stage()
        # Whether the kernel has raised on a call that it need not take.
        self.has_raised = False
        self._guards_allocations = rules.checks("allocations")

    def frame(
        self, call: Call, placement: Placement = _PLAIN, earlier: Frame | None = None
    ) -> Frame:
        placement = placement._replace(guards_allocations=self._guards_allocations)
        return frame_for(self.kernel, call, self.rules, placement, earlier)

    def stop_guarding_unless_needed(self, frame: Frame) -> None:
        """Watching each op takes time, and not every kernel allocates."""
        if not frame.allocations.are_worth_watching:
            self._guards_allocations = frame.guards_allocations = False

    @contextmanager
    def at(self, stage: Stage) -> Iterator[None]:
        """The calls and the failures in its body belong to this stage."""
        before, self._stage = self._stage, stage
        try:
            yield
        except Failure as error:
            if error.finding.cause == "device":  # the stage's advice is for the kernel
                raise
            raise Failure(error.finding._replace(stage=stage)) from None
        finally:
            self._stage = before

    def call(self, frame: Frame, problem: Problem, inputs: Tensors, **loading: Any) -> Tensors:
        """Raises the kernel's Refusal too."""

        def run(given: Tensors) -> Tensors:
            frame.load(given, params=problem.call.params, **loading)
            return frame.run()

        outputs = self._observed(run, problem, inputs)
        for warning in frame.warnings if self._stage.is_judged else ():
            self.result.warn(warning)
        return self._settled(problem, outputs)

    def capture(self, frame: Frame, problem: Problem) -> Replay:
        replays = []

        def run(given: Tensors) -> Tensors:
            frame.load(given)
            replays.append(frame.capture())
            return {}

        self._observed(run, problem, problem.inputs)
        return replays[0]

    def replay(self, replay: Replay, problem: Problem) -> Tensors:
        return self._settled(problem, self._observed(replay, problem, problem.inputs))

    def _observed(self, run: Replay, problem: Problem, inputs: Tensors) -> Tensors:
        outputs: Tensors = {}
        stage = self._stage
        if not stage.words and FRAMEWORKS[self.kernel.framework].is_compiled:
            # Nothing but a crash shows that it followed a null pointer.
            stage = stage._replace(crash_hint=self.kernel.how_to_require(problem.call))
        self._observer.call_starts(stage, problem, inputs)
        if self.kernel.framework == "torch":
            inputs = problem.beside_reference(inputs)
        try:
            outputs = _under_its_name(stage)(run, inputs)
        finally:
            self._observer.call_ends(outputs)
        return outputs

    def _settled(self, problem: Problem, outputs: Tensors) -> Tensors:
        is_settled = self._stage.is_judged and not self.rules.refusal
        return self.checker.for_problem(problem).settled(outputs) if is_settled else outputs

    def offer(
        self, frame: Frame, problem: Problem, inputs: Tensors | None = None, may_raise: bool = True
    ) -> Tensors | None:
        """A call that no case asks for. None if the kernel says that it does not take it."""
        try:
            return self.call(frame, problem, inputs or problem.inputs)
        except Refusal:
            return None
        except Failure as error:
            if error.finding.cause != "exception" or error.finding.spoils_process:
                raise
            # Raising is how a plain function refuses. For another, once is enough to tell.
            if not (self.kernel.is_undeclared or may_raise):
                raise
            if not (self.kernel.is_undeclared or self.has_raised):
                self.result.warn(f"{self._stage.words}, {error.finding.detail.splitlines()[0]}")
            self.has_raised = True
            return None

    def is_right(self, problem: Problem, outputs: Tensors) -> bool:
        """For another problem's outputs, with no warnings."""
        try:
            for asked, given in self._parts(problem, outputs):
                Checker(asked, self.rules, self.kernel).judge(given)
        except Failure:
            return False
        return True

    def judge(
        self,
        frame: Frame,
        problem: Problem,
        outputs: Tensors,
        scores: Scores | None = None,
        checker: Checker | None = None,
        lenient: bool = False,
    ) -> None:
        """The outputs of the frame's latest call. `lenient` is about NaN and infinities."""
        try:
            for asked, given in self._parts(problem, outputs, lenient):
                (checker or self.checker).for_problem(asked).judge(given, frame.unwritten, scores)
        except Failure as error:
            finding = self._with_source_of_nan(error.finding, frame, problem, outputs)
            raise Failure(self._with_packing_order(finding, problem, outputs)) from None

    def _parts(
        self, problem: Problem, outputs: Tensors, lenient: bool = False
    ) -> Iterable[tuple[Problem, Tensors]]:
        if lenient or self.rules.lenient_on_non_finite:
            return meaningful_parts(problem, outputs)
        return [(problem, outputs)]

    def _with_packing_order(self, finding: Finding, problem: Problem, outputs: Tensors) -> Finding:
        """Names the packed tensors, if the outputs would be right with those in the other order."""
        tensors = problem.call.inputs | problem.call.outputs
        names = [name for name, tensor in tensors.items() if tensor.dtype in PACKED]
        if finding.cause != "values" or problem.stored:
            return finding
        guesses = [[name] for name in names]
        if len(names) > 1:
            guesses.append(names)
        for swapped in guesses:
            inputs, given = (
                {n: with_groups_reversed(x) if n in swapped else x for n, x in each.items()}
                for each in (problem.inputs, outputs)
            )
            other = problem.with_inputs(inputs)
            if other.is_valid and self.is_right(other, given):
                pattern = f"{' and '.join(swapped)} {_WRONG_ORDER}"
                return finding._replace(patterns=(pattern,), stray_nan="", source_of_nan="")
        return finding

    def _with_source_of_nan(
        self, finding: Finding, frame: Frame, problem: Problem, outputs: Tensors
    ) -> Finding:
        """Poison is NaN, so a call with the other poison shows whether the kernel read it."""
        if frame.has_second_poison or not finding.stray_nan:
            return finding
        loading = {"config": frame.config, "second_poison": True}
        try:
            with self.at(_SOURCE_OF_NAN):
                again = self.call(frame, problem, frame.loaded, **loading)
        except Refusal:
            return finding
        except Failure as error:
            return finding._replace(spoils_process=error.finding.spoils_process)
        before, after = (np.isnan(widened(each[finding.tensor])) for each in (outputs, again))
        source = "the kernel's own arithmetic"
        if before.shape != after.shape or (before & ~after).any():
            source = "poison read from outside a tensor, or from memory that it never wrote"
        return finding._replace(source_of_nan=source)
