"""Judging one set of outputs: element bounds, the case's criteria, the op's invariants."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from opcase.case.criteria import Criterion
from opcase.case.settings import Settings
from opcase.engine.subject import Subject
from opcase.errors import Failure
from opcase.judge.bound import Accepted, Bound, Tolerance
from opcase.judge.diagnosis import Mismatch
from opcase.judge.scores import breaches, score
from opcase.judge.ties import Ties
from opcase.ops.dtypes import INTEGERS, Array, bits, name_of, narrowed, widened
from opcase.ops.hook import Hook
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors, hook_array, hook_tensors

Scores = dict[str, dict[str, Any]]
# What an output held before the call, where that is known.
Unwritten = Callable[[str], Array | None]

# Naming the pattern of a mismatch takes several wide copies, so a huge one is shown in part.
_MOST_DIAGNOSED = 1 << 26
_TIED = (
    "\n  each is an exact tie that the reference breaks the other way; "
    "if both ways are right, say so with the op's `accept`"
)


class Checker:
    def __init__(self, subject: Subject, settings: Settings, kernel: Kernel | None) -> None:
        self.subject, self._settings, self._kernel = subject, settings, kernel
        self._bounds: dict[str, Bound] = {}
        self._checks = subject.options.checks

    def for_subject(self, subject: Subject) -> "Checker":
        return self if subject is self.subject else Checker(subject, self._settings, self._kernel)

    def criteria(self, name: str) -> tuple[Criterion, ...]:
        return self._settings.criteria or self.subject.criteria[name]

    def tolerance(self, name: str) -> Tolerance:
        case, kernel = self._settings, self._kernel
        plain = kernel if kernel and case.rtol is None and case.atol is None else case
        limits = {c.name: max(c.threshold, c.imaginary_threshold, 0) for c in self.criteria(name)}
        return Tolerance(
            case.precision or (kernel.precision if kernel else None),
            plain.rtol,
            plain.atol,
            max(limits.get("DIFF1", 0), limits.get("DIFF2", 0), limits.get("DIFF3", 0)),
            limits.get("DIFF3_2", 0),
        )

    def bound(self, name: str) -> Bound:
        if name not in self._bounds:
            subject = self.subject
            dtype, stored = subject.plan.outputs[name].dtype, subject.stored.get(name)
            self._bounds[name] = Bound(subject.oracle, name, dtype, self.tolerance(name), stored)
        return self._bounds[name]

    def judge(
        self,
        outputs: Tensors,
        unwritten: Unwritten = lambda name: None,
        scores: Scores | None = None,
    ) -> None:
        """Raises Failure. The criteria apply only with `scores`, which is then filled in."""
        failures: list[Failure] = []
        for name in self.subject.compared:
            got, found = outputs[name], {}
            hook = self.subject.plan.op.accept.get(name)
            accepted = cache(partial(self._accepted, name, hook, outputs)) if hook else None
            is_integer = self.subject.plan.outputs[name].dtype in INTEGERS
            if is_integer:
                accepted = cache(partial(self._other_integers, name, got, accepted))
                failures += self._exact(name, got, accepted, unwritten)
            elif self._checks("bound"):
                found["margin"] = self.bound(name).margin(got, accepted)
                if found["margin"] > 1:
                    bound = self.bound(name)
                    details = bound.details(got, accepted)
                    failures.append(
                        _failure(Mismatch(name, got, bound.expected, *details, unwritten(name)))
                    )
            if scores is not None:
                scores[name] = found
                failures += self._score(name, got, accepted, found)
        if failures:
            message = "\n".join(map(str, failures))
            first = min(failures, key=lambda failure: failure.cause != "values")
            raise Failure(first.cause, message, **first.extras)
        if self._checks("invariants") and self.subject.compared:
            for invariant in self.subject.plan.op.invariants:
                self._check_invariant(invariant, outputs)

    def _exact(
        self, name: str, got: Array, accepted: Accepted | None, unwritten: Unwritten
    ) -> list[Failure]:
        expected = self.baseline(name)
        # A bool that was never written is neither 0 nor 1.
        wrong = np.asarray((got.view(np.uint8) if got.dtype == bool else got) != expected)
        if accepted is not None and wrong.any():
            wrong &= ~accepted()
        if not wrong.any():
            return []
        if wrong.size > _MOST_DIAGNOSED:
            at = int(np.argmax(wrong))
            index = [int(i) for i in np.unravel_index(at, wrong.shape)]
            return [
                Failure(
                    "values",
                    f"{name}: {np.count_nonzero(wrong)} of {wrong.size} elements are wrong\n"
                    f"  first at {index}: got {got.flat[at]}, expected {expected.flat[at]}",
                )
            ]
        ratios = np.where(wrong, np.abs(got.astype(float) - expected) + 2, 0)
        nothing = np.zeros(got.shape)
        mismatch = Mismatch(name, got, widened(expected), ratios, nothing, unwritten(name))
        ties = self._ties(name, got)
        return [_failure(mismatch, _TIED * bool(ties and ties.exact[wrong].all()))]

    def _other_integers(self, name: str, got: Array, accepted: Accepted | None) -> Array:
        mask = accepted() if accepted else np.zeros(got.shape, bool)
        ties = self._ties(name, got)
        if ties is None or (mask | (bits(got) == bits(self.baseline(name)))).all():
            return mask
        return np.asarray(mask | ties.rounded_otherwise())

    def _ties(self, name: str, got: Array) -> Ties | None:
        """None where float32 rounding has no say in an integer output."""
        subject = self.subject
        dtypes = {tensor.dtype for tensor in subject.plan.inputs.values()} - INTEGERS
        applies = dtypes - {"float64", "complex128"} and name not in subject.stored
        return Ties(subject.oracle, name, got) if applies else None

    def baseline(self, name: str) -> Array:
        """The expected values, rounded to the output's dtype."""
        subject, dtype = self.subject, self.subject.plan.outputs[name].dtype
        return narrowed(
            subject.expected()[name] if dtype in INTEGERS else self.bound(name).expected, dtype
        )

    def _score(
        self, name: str, got: Array, accepted: Accepted | None, found: dict[str, Any]
    ) -> list[Failure]:
        criteria = self.criteria(name)
        names = [criterion.name for criterion in criteria]
        if self.subject.options.all_criteria:
            names = sorted({*names, "DIFF1", "DIFF2", "DIFF3"})
        if not names:
            return []
        baseline, is_integer = self.baseline(name), name_of(got.dtype) in INTEGERS
        if accepted is not None:
            outside = got != baseline if is_integer else self.bound(name).details(got)[0] > 1
            baseline = np.where(outside & accepted(), got, baseline) if outside.any() else baseline
        scores = score(got, baseline, {*names, "DIFF3_2"})
        if not np.isfinite(scores["DIFF3_2"]).all() or (
            not is_integer and criteria_breached(name, criteria, scores)
        ):
            kept = ~self.bound(name).unscorable(got)
            scores = score(got[kept], baseline[kept], {*names, "DIFF3_2"})
        found |= {n: scores[n][0] if len(scores[n]) == 1 else list(scores[n]) for n in names}
        if not np.isfinite(scores["DIFF3_2"]).all():
            if found.get("margin", 0) > 1:
                return []
            return [Failure("criteria", f"{name}: its non-finite values are not the expected ones")]
        return [Failure("criteria", breach) for breach in criteria_breached(name, criteria, scores)]

    def _hook_scope(self, hook: Hook, outputs: Tensors) -> dict[str, Any]:
        subject, plan = self.subject, self.subject.plan
        wanted = [name for name in hook.names if name in plan.op.inputs]
        scope = plan.scope | hook_tensors(plan.op, plan.spec, subject.inputs, wanted)
        scope |= {
            "spec": plan.spec,
            "out": hook_tensors(plan.op, plan.spec, outputs, plan.op.outputs),
        }
        if "expected" in hook.names:
            expected = subject.oracle.expected
            scope["expected"] = hook_tensors(plan.op, plan.spec, expected, plan.op.outputs)
        floats = [name for name in subject.compared if plan.outputs[name].dtype not in INTEGERS]
        roundoffs = (self.tolerance(name).roundoff(plan.outputs[name].dtype) for name in floats)
        return scope | {"roundoff": max(roundoffs, default=0.0)}

    def _accepted(self, name: str, hook: Hook, outputs: Tensors) -> Array:
        plan = self.subject.plan
        with np.errstate(all="ignore"):
            mask = np.asarray(hook(self._hook_scope(hook, outputs)), bool)
        return np.array(hook_array(plan.op, plan.spec, name, mask, "accept"), order="C")

    def _check_invariant(self, invariant: Hook, outputs: Tensors) -> None:
        subject, tensors = self.subject, self.subject.plan.outputs
        if any(tensor.size and name not in subject.compared for name, tensor in tensors.items()):
            return
        breach = self._breach(invariant, outputs)
        if breach:
            true = {n: narrowed(x, tensors[n].dtype) for n, x in subject.oracle.expected.items()}
            if not self._breach(invariant, true):
                raise Failure("invariant", f"the invariant {invariant.name} does not hold{breach}")

    def _breach(self, invariant: Hook, outputs: Tensors) -> str:
        with np.errstate(all="ignore"):
            found = invariant(self._hook_scope(invariant, outputs))
            if found is None:
                return ""
            value, expected, allowed = np.broadcast_arrays(*found)
            wrong = ~(np.abs(value - expected) <= allowed) & (value != expected)
        if not wrong.any():
            return ""
        at = np.unravel_index(int(np.argmax(wrong)), wrong.shape)
        return (
            f" in {np.count_nonzero(wrong)} of {wrong.size} places\n"
            f"  first at {[int(i) for i in at]}: "
            f"got {value[at]:.9g}, expected {expected[at]:.9g}, allowed {allowed[at]:.3g}"
        )


def _failure(mismatch: Mismatch, more: str = "") -> Failure:
    return Failure("values", mismatch.describe() + more, heat_map=mismatch.heat_map())


def criteria_breached(
    output: str, criteria: tuple[Criterion, ...], scores: dict[str, tuple[float, ...]]
) -> list[str]:
    return [
        f"{output}: DIFF4 is {value:g}: every difference has the same sign"
        if criterion.name == "DIFF4"
        else f"{output}: {criterion.name} is {value:.6e}, over its threshold of {threshold:g}"
        for criterion in criteria
        for value, threshold in zip(scores[criterion.name], criterion[1:], strict=False)
        if breaches(criterion.name, value, threshold)
    ]
