"""One kernel on one problem: the call, its reruns, and the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from opcase.call import float_state
from opcase.call.buffer import Placement, poison_element
from opcase.call.conventions import frame_class
from opcase.call.frame import Frame
from opcase.engine.checker import Checker
from opcase.engine.drift import CONFIRMING, check_drift
from opcase.engine.gradient import check_gradient
from opcase.engine.problem import Problem
from opcase.engine.reruns import REPEAT, RERUNS, Rerun, reruns
from opcase.engine.rules import OwedRefusal, Rules, owed_refusal
from opcase.errors import Refusal, Skip
from opcase.findings import Failure, Stage, failure
from opcase.ops.call import Call
from opcase.ops.dtypes import Array, bits, same_bits
from opcase.ops.frameworks import FRAMEWORKS
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors
from opcase.options import HOST
from opcase.records import Result

# The names that --no-check takes.
CHECKS = (
    *("bound", "drift", "invariants", "memory", "gradient", "weak", "float-state"),
    *("reruns", REPEAT.rerun, *RERUNS),
)
_DEFAULT_RULES = Rules()
_PLAIN = Placement()


class Observer:
    """Is told of each call of the kernel, to time it or to keep its tensors. This one is idle."""

    def call_starts(self, stage: Stage, problem: Problem, inputs: Tensors) -> None:
        pass

    def call_ends(self, outputs: Tensors) -> None:
        """There are no outputs after a refusal or a failure."""


def run(
    problem: Problem,
    kernel: Kernel,
    rules: Rules = _DEFAULT_RULES,
    observer: Observer | None = None,
) -> Result:
    """Judge a kernel. A fault in the problem, or in the op's own code, is raised."""
    result = Result("", problem.call.op.name, kernel.backend, "")
    try:
        with float_state.default_modes():
            trial = _Trial(problem, kernel, rules, observer or Observer(), result)
            if refusal := owed_refusal(problem.call, kernel, rules):
                trial.expect_refusal(refusal)
            else:
                trial.expect_outputs()
    except Skip as skip:
        result.status, result.message = "skipped", str(skip)
    except Failure as error:
        result.record(error.finding)
    return result


def frame_for(kernel: Kernel, call: Call, rules: Rules, placement: Placement = _PLAIN) -> Frame:
    is_on_device = FRAMEWORKS[kernel.framework].follows_device or kernel.device != HOST
    device = rules.device if is_on_device else HOST
    return frame_class(kernel.framework)(kernel, call, device, placement, rules.unchecked)


class _Trial:
    """The steps of `run`. Each raises Failure, and adds its warnings and scores to the result."""

    def __init__(
        self, problem: Problem, kernel: Kernel, rules: Rules, observer: Observer, result: Result
    ) -> None:
        self._problem, self._kernel, self._rules = problem, kernel, rules
        self._observer, self._result = observer, result
        self._checker = Checker(problem, rules, kernel, result.warn)
        self._stage = Stage()

    def expect_refusal(self, owed: OwedRefusal) -> None:
        wanted = f"expected {owed.status}"
        if owed.words:
            wanted += f" with {owed.words!r}"
        if owed.reason:
            wanted += f" ({owed.reason})"
        frame = frame_for(self._kernel, self._problem.call, self._rules)
        try:
            self._call(frame, self._problem, self._problem.inputs)
        except Refusal as refusal:
            if not owed.is_met_by(refusal):
                detail = f"{wanted}, but the kernel gave {refusal.status}: {refusal}"
                raise failure("wrong-refusal", detail, kind=refusal.status) from None
        else:
            detail = f"{wanted}, but the kernel accepted the call"
            raise failure("not-refused", detail, kind=owed.status)

    def expect_outputs(self) -> None:
        problem, rules = self._problem, self._rules
        problem.expected()  # an invalid problem fails as such, before the kernel sees it
        frame = frame_for(self._kernel, problem.call, rules)
        first = self._outputs_of(frame)
        self._result.extras["call_seconds"] = frame.seconds
        self._checker.judge(first, partial(self._unwritten, problem.inputs), self._result.scores)
        self._checker.warn_of_loose_bounds()
        if levels := self._checker.levels(first):
            self._result.extras["rounding"] = levels
        if rules.checks("reruns") and problem.call.elements <= rules.rerun_elements:
            if rules.checks(REPEAT.rerun):
                with self._at(REPEAT):
                    self._repeat(frame, first)
            for stage, rerun in reruns(problem, frame, rules):
                with self._at(stage):
                    self._rerun(rerun, frame, first)
        call_again = partial(self._probe, frame) if rules.checks("reruns") else None
        check_drift(self._checker, first, call_again)
        if rules.checks("gradient") and problem.make_forward:
            if problem.gradient_checked is None:
                problem.gradient_checked = check_gradient(problem)
            self._result.extras["gradient_checked"] = problem.gradient_checked

    def _call(
        self, frame: Frame, problem: Problem, inputs: Tensors, second_poison: bool = False
    ) -> Tensors:
        outputs: Tensors = {}
        self._observer.call_starts(self._stage, problem, inputs)
        try:
            frame.load(inputs, second_poison=second_poison)
            outputs = frame.run()
        finally:
            self._observer.call_ends(outputs)
        for warning in frame.warnings:
            self._result.warn(warning)
        return outputs

    def _outputs_of(self, frame: Frame, *, second_poison: bool = False) -> Tensors:
        try:
            return self._call(frame, self._problem, self._problem.inputs, second_poison)
        except Refusal as refusal:
            tensors = self._problem.call.inputs.items()
            listed = ", ".join(f"{name} {t.dtype}{list(t.shape)}" for name, t in tensors)
            detail = f"the kernel refused a valid call with {refusal.status}: {refusal}"
            raise failure("refused", f"{detail}\n  inputs: {listed}", kind=refusal.status) from None

    @contextmanager
    def _at(self, stage: Stage) -> Iterator[None]:
        self._stage = stage
        try:
            yield
        except Failure as error:
            raise Failure(error.finding._replace(stage=stage)) from None

    def _repeat(self, frame: Frame, first: Tensors) -> None:
        second = self._outputs_of(frame, second_poison=True)
        differing = self._differing(first, second)
        if not differing:
            return
        unwritten = partial(self._unwritten, self._problem.inputs, second_poison=True)
        self._checker.judge(second, unwritten)
        # An op may leave part of an output unspecified, and a kernel then need not write it.
        unstable = [n for n in differing if _differs_if_written(first[n], second[n], unwritten(n))]
        if not unstable:
            return
        seen = f"the bits of {' and '.join(unstable)} differ between two equal calls"
        if self._kernel.deterministic:
            detail = f"{seen}, and the kernel declares itself deterministic"
            raise failure("nondeterministic", detail, tensor=unstable[0])
        self._result.warn(f"{seen}: the kernel is not deterministic")

    def _rerun(self, rerun: Rerun, frame: Frame, first: Tensors) -> None:
        problem = rerun.problem or self._problem
        inputs = {**problem.inputs, **rerun.changed_inputs}
        if rerun.call:
            frame = frame_for(self._kernel, rerun.call, self._rules, rerun.placement)
        try:
            outputs = self._call(frame, problem, inputs)
        except Refusal:
            return
        if problem is self._problem and not self._differing(first, outputs):
            return
        try:
            self._checker.for_problem(problem).judge(outputs, partial(self._unwritten, inputs))
        except Failure:
            rerun.check_premise()
            raise

    def _probe(self, frame: Frame, problem: Problem) -> Tensors | None:
        """A call on data that the case did not give, which the kernel may therefore reject."""
        with self._at(CONFIRMING):
            try:
                return self._call(frame, problem, problem.inputs)
            except Refusal:
                return None
            except Failure as error:
                if error.finding.spoils_process:
                    raise
                return None

    def _differing(self, first: Tensors, second: Tensors) -> list[str]:
        return [name for name in self._problem.compared if not same_bits(first[name], second[name])]

    def _unwritten(self, inputs: Tensors, name: str, second_poison: bool = False) -> Array | None:
        """What an output holds where the kernel does not write it; None if the kernel makes it."""
        call = self._problem.call
        if name in call.aliases:
            return inputs[call.aliases[name]]
        if self._kernel.takes_out:
            return poison_element(call.outputs[name].dtype, second_poison)
        return None


def _differs_if_written(first: Array, second: Array, unwritten: Array | None) -> bool:
    if unwritten is None:
        return True
    return bool(((bits(first) != bits(second)) & (bits(second) != bits(unwritten))).any())
