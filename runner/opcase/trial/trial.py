"""One kernel on one problem: the call, its reruns, and the result."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from opcase.arrays.adapters import own_random_state
from opcase.arrays.neutral import Placed, bits, like
from opcase.arrays.resident import placed_arrays, updated
from opcase.call.devices.allocations import FreeingDeviceMemory
from opcase.call.frame import Frame
from opcase.errors import Refusal, Skip
from opcase.findings import Failure, Stage, failure
from opcase.judge.gradient import check_gradient
from opcase.judge.non_finite import has_unlisted
from opcase.judge.problem import Problem
from opcase.judge.variations import Variations
from opcase.native import float_state
from opcase.ops.call import OwedRefusal
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors
from opcase.options import HOST
from opcase.records import Result
from opcase.trial.caller import Caller, Observer
from opcase.trial.confirm import CONFIRMING, check_drift, explained
from opcase.trial.reruns import REPEAT, RERUNS, reruns
from opcase.trial.reruns.rerun import FRESH, FirstCall, Rerun
from opcase.trial.reruns.variants import KINDS
from opcase.trial.rules import Rules, owed_refusal
from opcase.trial.sampling import Sampler

# The names that --no-check takes.
CHECKS = (
    *("bound", "drift", "invariants", "memory", "allocations", "gradient", "weak", "float-state"),
    *("reruns", REPEAT.rerun, *RERUNS, *KINDS[1:]),
)
_DEFAULT_RULES = Rules()
_ON_HOLLOW = Stage(
    words="on a call that must be refused, whose vast tensors have no memory",
    crash_hint="it went on to use them",
    is_judged=False,
)


def run(
    problem: Problem,
    kernel: Kernel,
    rules: Rules = _DEFAULT_RULES,
    variations: Variations | None = None,
    observer: Observer | None = None,
) -> Result:
    """Judge a kernel. A fault in the problem, or in the op's own code, is raised."""
    result = Result("", problem.call.op.name, kernel.backend, "")
    if rules.device != HOST and not kernel.uses_device:
        result.extras["on_host"] = True
    try:
        with float_state.default_modes(), FreeingDeviceMemory():
            caller = Caller(problem, kernel, rules, observer or Observer(), result)
            trial = _Trial(variations or Variations(problem), caller)
            if refusal := owed_refusal(problem.call, kernel, rules):
                trial.expect_refusal(refusal)
            else:
                trial.expect_outputs()
    except Skip as skip:
        result.status, result.message = "skipped", str(skip)
    except Failure as error:
        result.record(error.finding)
    return result


class _Trial:
    """The steps of `run`. Each raises Failure, and adds its warnings and scores to the result."""

    def __init__(self, variations: Variations, caller: Caller) -> None:
        self._problem, self._variations, self._caller = variations.problem, variations, caller
        self._rules, self._result = caller.rules, caller.result

    def expect_refusal(self, owed: OwedRefusal) -> None:
        problem, wanted = self._problem, f"expected {owed.status}"
        if owed.words:
            wanted += f" with {owed.words!r}"
        if owed.reason:
            wanted += f" ({owed.reason})"
        try:
            with self._caller.at(_ON_HOLLOW if problem.call.hollow else Stage()):
                self._caller.call(self._caller.frame(problem.call), problem, problem.inputs)
        except Refusal as refusal:
            if not owed.is_met_by(refusal):
                detail = f"{wanted}, but the kernel gave {refusal.status}: {refusal}"
                raise failure("wrong-refusal", detail, kind=refusal.status) from None
        else:
            detail = f"{wanted}, but the kernel accepted the call"
            raise failure("not-refused", detail, kind=owed.status)

    def expect_outputs(self) -> None:
        problem, extras = self._problem, self._result.extras
        problem.run_reference()  # an invalid problem fails as such, before the kernel sees it
        frame = self._caller.frame(problem.call)
        with own_random_state(seed=0) if problem.call.op.random else nullcontext():
            try:
                first = self._outputs_of(frame)
            finally:
                extras["call_seconds"] = frame.seconds
            if frame.unguarded:
                extras["unguarded"] = frame.unguarded
            if problem.call.op.random:
                self._expect_distribution(frame, first)
            else:
                self._expect_values(frame, first)

    def _expect_values(self, frame: Frame, first: Tensors) -> None:
        problem, rules, extras = self._problem, self._rules, self._result.extras
        checker = self._caller.checker
        probe = partial(self._probe, frame) if self._takes_other_data() else None
        try:
            self._caller.judge(frame, problem, first, self._result.scores)
        except Failure as error:
            raise Failure(
                explained(error.finding, checker, first, probe, self._variations)
            ) from None
        # The statistics of rounding need every element to count.
        is_whole = self._is_whole()
        if is_whole:
            checker.warn_of_loose_bounds()
            if rules.reports_levels and (levels := checker.levels(first)):
                extras["rounding"] = levels
        if rules.checks("reruns"):
            self._caller.stop_guarding_unless_needed(frame)
            if rules.checks(REPEAT.rerun):
                with self._caller.at(REPEAT):
                    self._repeat(frame, first)
            self._make_reruns(frame, first, self._rerun)
        if is_whole:
            check_drift(checker, first, probe, self._variations, self._note_drift)
        if rules.checks("gradient") and problem.call.op.forward:
            extras["gradient_checked"] = check_gradient(self._variations)

    def _note_drift(self, output: str, mean: float) -> None:
        self._result.extras.setdefault("drift", {})[output] = mean

    def _takes_other_data(self) -> bool:
        return self._rules.checks("reruns") and FRESH not in self._caller.kernel.unsupported

    def _is_whole(self) -> bool:
        return not (self._rules.lenient_on_non_finite and has_unlisted(self._problem))

    def _expect_distribution(self, frame: Frame, first: Tensors) -> None:
        if not (self._problem.compared and self._is_whole()):
            return
        has_seed = isinstance(self._problem.call.op.random, str)
        if has_seed and self._rules.checks("reruns") and self._rules.checks(REPEAT.rerun):
            with self._caller.at(REPEAT):
                self._repeat(frame, first)
        sampler = Sampler(self._caller.checker)
        sampler.check(partial(self._draw, frame, Rerun("")))
        if self._rules.checks("reruns"):
            self._make_reruns(frame, first, partial(self._random_rerun, sampler))

    def _draw(self, frame: Frame, rerun: Rerun, seed: int) -> Tensors:
        problem = (rerun.problem or self._problem).reseeded(seed)
        with rerun.around():
            inputs = updated(problem.inputs, rerun.changed_inputs)
            return self._outputs_of(frame, problem, inputs, config=rerun.config)

    def _random_rerun(self, sampler: Sampler, rerun: Rerun, frame: Frame, first: Tensors) -> None:
        draw = partial(self._draw, frame, rerun)
        try:
            if rerun.problem is None:
                sampler.screen(draw(0), draw)
            elif rerun.call is None:
                Sampler(self._caller.checker.for_problem(rerun.problem)).check_if_unusual(draw)
        except Failure as error:
            if error.finding.cause != "refused" and rerun.is_fair():
                raise

    def _outputs_of(
        self,
        frame: Frame,
        problem: Problem | None = None,
        inputs: Tensors | None = None,
        **loading: Any,
    ) -> Tensors:
        problem = problem or self._problem
        try:
            return self._caller.call(frame, problem, inputs or problem.inputs, **loading)
        except Refusal as refusal:
            detail = f"the kernel refused a valid call with {refusal.status}: {refusal}"
            detail += f"\n  inputs: {self._problem.call.inputs_in_words()}"
            raise failure("refused", detail, kind=refusal.status) from None

    def _make_reruns(
        self, frame: Frame, first: Tensors, make: Callable[[Rerun, Frame, Tensors], None]
    ) -> None:
        is_slow = self._result.extras["call_seconds"] > self._rules.rerun_seconds
        for stage, rerun in reruns(
            FirstCall(self._variations, frame, self._caller, first, is_slow)
        ):
            try:
                with self._caller.at(stage):
                    own = rerun.call and self._caller.frame(rerun.call, rerun.placement, frame)
                    make(rerun, own or frame, first)
            except Failure as error:
                if not (self._caller.kernel.is_undeclared and error.finding.cause == "exception"):
                    raise
                # It may raise on what is new, as .view() does on a strided tensor.
                self._caller.has_raised = True
        if self._caller.has_raised and self._caller.kernel.is_undeclared:
            with self._caller.at(REPEAT):  # it may not have stopped working
                self._outputs_of(frame)

    def _repeat(self, frame: Frame, first: Tensors) -> None:
        second = self._outputs_of(frame, second_poison=True)
        differing = self._problem.differing(first, second)
        if not differing:
            return
        self._caller.judge(frame, self._problem, second)
        # An op may leave part of an output unspecified, and a kernel then need not write it.
        before, after = placed_arrays(first), placed_arrays(second)
        unstable = [
            name
            for name in differing
            if _differs_if_written(before[name], after[name], frame.unwritten(name))
        ]
        if not unstable:
            return
        seen = f"the bits of {' and '.join(unstable)} differ between two equal calls"
        if self._caller.kernel.deterministic:
            detail = f"{seen}, and the kernel declares itself deterministic"
            raise failure("nondeterministic", detail, tensor=unstable[0])
        self._result.warn(f"{seen}: the kernel is not deterministic")

    def _rerun(self, rerun: Rerun, frame: Frame, first: Tensors) -> None:
        problem = rerun.problem or self._problem
        inputs = updated(problem.inputs, rerun.changed_inputs)
        try:
            with rerun.around():
                outputs = self._caller.call(frame, problem, inputs, config=rerun.config)
        except Refusal:
            return
        if problem is self._problem and not self._problem.differing(first, outputs):
            return
        try:
            self._caller.judge(frame, problem, outputs)
        except Failure:
            if rerun.is_fair():
                raise

    def _probe(self, frame: Frame, problem: Problem) -> Tensors | None:
        """A call on data that the case did not give, which the kernel may therefore reject."""
        with self._caller.at(CONFIRMING):
            return self._caller.offer(frame, problem)


def _differs_if_written(first: Placed, second: Placed, unwritten: Placed | None) -> bool:
    if unwritten is None:
        return True
    return bool(
        ((bits(first) != bits(second)) & (bits(second) != bits(like(unwritten, second)))).any()
    )
