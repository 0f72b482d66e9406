"""One kernel on one case: the call, its reruns, and the verdict."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from opcase.call.buffer import Placement, poison_byte
from opcase.call.conventions import frame_class
from opcase.call.frame import Call, Frame, Outcome
from opcase.case.settings import Settings
from opcase.engine import gradient
from opcase.engine.checker import Checker, Scores
from opcase.engine.reruns import Rerun, check_premise, reruns
from opcase.engine.subject import Subject
from opcase.engine.upstream import judge_as_upstream
from opcase.errors import Failure
from opcase.ops.dtypes import Array, bits, numpy_dtype, same_bits
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors
from opcase.records import Result

# Told of each call as it starts, and None as it ends, to time it and to explain a crash.
Announce = Callable[[str | None], None]


class Trial:
    def __init__(
        self,
        subject: Subject,
        kernel: Kernel,
        settings: Settings,
        result: Result,
        announce: Announce,
    ) -> None:
        self.subject, self.result, self.announce = subject, result, announce
        plan, options = subject.plan, subject.options
        on_device = kernel.framework == "torch" or kernel.device != "cpu"
        device = options.device if on_device else "cpu"
        self.call = Call(
            kernel,
            plan.spec,
            plan.params,
            plan.aliases,
            plan.twins,
            device,
            options.checks("memory"),
        )
        self.checker = Checker(subject, settings, kernel)
        self._stage = ""
        self.first_outputs: Tensors = {}
        # The latest call, for --dump.
        self.latest: tuple[Subject, Tensors, Tensors] = (subject, subject.inputs, {})

    def frame(self, call: Call | None = None, placement: Placement | None = None) -> Frame:
        return frame_class(self.call.kernel.framework)(call or self.call, placement or Placement())

    def expect_refusal(self, status: str, words: str, why: str = "") -> None:
        refusal = self._run(self.frame(), self.subject, self.subject.inputs).refusal
        wanted = (
            f"expected {status}" + (f" with {words!r}" if words else "") + (why and f" ({why})")
        )
        if refusal is None:
            raise Failure("not-refused", f"{wanted}, but the kernel accepted the call")
        if refusal.status != status or words not in str(refusal):
            raise Failure(
                "wrong-refusal", f"{wanted}, but the kernel gave {refusal.status}: {refusal}"
            )

    def expect_outputs(self) -> None:
        subject = self.subject
        subject.expected()  # an invalid case fails as such, before the kernel sees it
        frame = self.frame()
        started = time.perf_counter()
        first = self.first_outputs = self.outputs_of(frame)
        self.result.extras["call_seconds"] = time.perf_counter() - started
        if not subject.options.compat:
            self._judge_fully(frame, first, self.result.scores)
            return
        ours = ""
        try:
            self._judge_fully(frame, first, {})
        except Failure as failure:
            ours = str(failure)
        try:
            judge_as_upstream(self.checker, first, self.result.scores)
        except Failure:
            self.result.warnings += [] if ours else ["without --compat=mluop this test would pass"]
            raise
        self.result.warnings += (
            [f"without --compat=mluop this test would fail: {ours}"] if ours else []
        )

    def outputs_of(self, frame: Frame, *, second_poison: bool = False) -> dict[str, Array]:
        outcome = self._run(frame, self.subject, self.subject.inputs, second_poison)
        if outcome.refusal:
            tensors = self.subject.plan.inputs.items()
            listed = ", ".join(f"{name} {t.dtype}{list(t.shape)}" for name, t in tensors)
            raise Failure(
                "refused",
                f"the kernel refused a valid call with {outcome.refusal.status}: "
                f"{outcome.refusal}\n"
                f"  inputs: {listed}",
            )
        return outcome.outputs

    def _run(
        self, frame: Frame, subject: Subject, inputs: Tensors, second_poison: bool = False
    ) -> Outcome:
        self.latest = (subject, inputs, {})
        self.announce(self._stage)
        try:
            frame.load(inputs, second_poison=second_poison)
            outcome = frame.run()
        finally:
            self.announce(None)
        self.latest = (subject, inputs, outcome.outputs)
        self.result.warnings += [w for w in outcome.warnings if w not in self.result.warnings]
        return outcome

    def _judge_fully(self, frame: Frame, first: Tensors, scores: Scores) -> None:
        subject, options = self.subject, self.subject.options
        self.checker.judge(first, partial(self._unwritten, subject.inputs, False), scores)
        if subject.plan.elements <= options.limits.rerun_elements:
            if options.checks("repeat"):
                with self._rerunning("with the same inputs"):
                    self._repeat(frame, first)
            for rerun in reruns(subject, self.call):
                with self._rerunning(rerun.label, rerun.advice):
                    self._rerun(rerun, frame, first)
        small = subject.plan.elements <= gradient.MOST_ELEMENTS
        if subject.plan.op.forward and small and options.checks("gradient"):
            if "gradient" not in subject.notes:
                subject.notes["gradient"] = gradient.check_gradient(subject)
            self.result.extras["gradient_checked"] = subject.notes["gradient"]

    @contextmanager
    def _rerunning(self, label: str, advice: str = "") -> Iterator[None]:
        self._stage = f"on the rerun {label}"
        try:
            yield
        except Failure as failure:
            lines = [f"the first call was right, but {self._stage}:", str(failure), advice]
            raise Failure(failure.cause, "\n".join(lines).rstrip(), **failure.extras) from None
        finally:
            self._stage = ""

    def _repeat(self, frame: Frame, first: Tensors) -> None:
        outputs = self.outputs_of(frame, second_poison=True)
        if differing := self._differing(first, outputs):
            self.checker.judge(outputs, partial(self._unwritten, self.subject.inputs, True))
            differing = [n for n in differing if not self._only_poison_differs(n, first, outputs)]
        if differing:
            problem = f"the bits of {' and '.join(differing)} differ between two equal calls"
            if self.call.kernel.deterministic:
                raise Failure(
                    "nondeterministic", f"{problem}, and the kernel declares itself deterministic"
                )
            self.result.warnings.append(f"{problem}: the kernel is not deterministic")

    def _rerun(self, rerun: Rerun, frame: Frame, first: Tensors) -> None:
        if rerun.call:
            frame = self.frame(rerun.call, rerun.placement)
        outcome = self._run(frame, rerun.subject, rerun.inputs)
        if outcome.refusal is None and (
            rerun.subject is not self.subject or self._differing(first, outcome.outputs)
        ):
            checker = self.checker.for_subject(rerun.subject)
            try:
                checker.judge(outcome.outputs, partial(self._unwritten, rerun.inputs, False))
            except Failure:
                check_premise(rerun)
                raise

    def _only_poison_differs(self, name: str, first: Tensors, second: Tensors) -> bool:
        """An op may leave part of an output unspecified, and a kernel then need not write it."""
        poison = self._unwritten(self.subject.inputs, True, name)
        if poison is None:
            return False
        return bool(
            ((bits(first[name]) == bits(second[name])) | (bits(second[name]) == bits(poison))).all()
        )

    def _differing(self, first: Tensors, second: Tensors) -> list[str]:
        return [name for name in self.subject.compared if not same_bits(first[name], second[name])]

    def _unwritten(self, inputs: Tensors, second_poison: bool, name: str) -> Array | None:
        if name in self.call.aliases:
            return inputs[self.call.aliases[name]]
        if not self.call.kernel.takes_out:
            return None
        dtype = self.subject.plan.outputs[name].dtype
        poison = np.full(numpy_dtype(dtype).itemsize, poison_byte(dtype, second_poison), np.uint8)
        return poison.view(numpy_dtype(dtype)).reshape(())
