"""Judging one set of outputs: element bounds, the case's criteria, the op's invariants."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from opcase.engine.problem import Problem
from opcase.engine.rules import Rules
from opcase.errors import DeclarationError
from opcase.findings import Failure, Finding, failure
from opcase.judge.bound import Accepted, Bound, Tolerance
from opcase.judge.diagnosis import Mismatch
from opcase.judge.scores import Criterion, breaches, score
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
    """Compares outputs with a problem's right ones. The kernel matters for what it declares."""

    def __init__(
        self,
        problem: Problem,
        rules: Rules,
        kernel: Kernel | None = None,
        warn: Callable[[str], None] = lambda warning: None,
    ) -> None:
        self.problem, self._rules, self._kernel, self._warn = problem, rules, kernel, warn
        self._bounds: dict[str, Bound] = {}

    def for_problem(self, problem: Problem) -> "Checker":
        if problem is self.problem:
            return self
        return Checker(problem, self._rules, self._kernel, self._warn)

    def criteria(self, name: str) -> tuple[Criterion, ...]:
        return self._rules.criteria or self.problem.criteria.get(name, ())

    def scored(self, name: str) -> list[str]:
        """The whole-tensor scores to report for an output."""
        names = [criterion.name for criterion in self.criteria(name)]
        return sorted({*names, "DIFF1", "DIFF2", "DIFF3"}) if self._rules.all_scores else names

    def compares_nothing(self) -> bool:
        """Whether there are values, and any at all would pass."""
        outputs = self.problem.call.outputs
        return any(tensor.size for tensor in outputs.values()) and not any(
            self._rules.checks("bound") or self.criteria(name) or outputs[name].dtype in INTEGERS
            for name in self.problem.compared
        )

    def tolerance(self, name: str) -> Tolerance:
        case, kernel = self._rules, self._kernel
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
            problem = self.problem
            dtype, stored = problem.call.outputs[name].dtype, problem.stored.get(name)
            self._bounds[name] = Bound(problem.oracle, name, dtype, self.tolerance(name), stored)
        return self._bounds[name]

    def judge(
        self,
        outputs: Tensors,
        unwritten: Unwritten = lambda name: None,
        scores: Scores | None = None,
    ) -> None:
        """Raises Failure. The criteria apply only with `scores`, which is then filled in."""
        findings: list[Finding] = []
        for name in self.problem.compared:
            got, found = outputs[name], {}
            hook = self.problem.call.op.accept.get(name)
            accepted = cache(partial(self._accepted, name, hook, outputs)) if hook else None
            is_integer = self.problem.call.outputs[name].dtype in INTEGERS
            if is_integer:
                accepted = cache(partial(self._other_integers, name, got, accepted))
                findings += self._exact(name, got, accepted, unwritten)
            elif self._rules.checks("bound"):
                found["margin"] = self.bound(name).margin(got, accepted)
                if found["margin"] > 1:
                    bound = self.bound(name)
                    details = bound.details(got, accepted)
                    findings.append(
                        _finding(Mismatch(name, got, bound.expected, *details, unwritten(name)))
                    )
            if scores is not None:
                scores[name] = found
                findings += self._score(name, got, accepted, found)
        if findings:
            first, *others = sorted(findings, key=lambda finding: finding.cause != "values")
            raise Failure(first._replace(others=tuple(others)))
        if self._rules.checks("invariants") and self.problem.compared:
            for invariant in self.problem.call.op.invariants:
                self._check_invariant(invariant, outputs)

    def _exact(
        self, name: str, got: Array, accepted: Accepted | None, unwritten: Unwritten
    ) -> list[Finding]:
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
                Finding(
                    "values",
                    f"{name}: {np.count_nonzero(wrong)} of {wrong.size} elements are wrong\n"
                    f"  first at {index}: got {got.flat[at]}, expected {expected.flat[at]}",
                    name,
                )
            ]
        ratios = np.where(wrong, np.abs(got.astype(float) - expected) + 2, 0)
        nothing = np.zeros(got.shape)
        mismatch = Mismatch(name, got, widened(expected), ratios, nothing, unwritten(name))
        ties = self._ties(name, got)
        finding = _finding(mismatch)
        if ties and ties.exact[wrong].all():
            finding = finding._replace(detail=finding.detail + _TIED)
        return [finding]

    def _other_integers(self, name: str, got: Array, accepted: Accepted | None) -> Array:
        mask = accepted() if accepted else np.zeros(got.shape, bool)
        ties = self._ties(name, got)
        if ties is None or (mask | (bits(got) == bits(self.baseline(name)))).all():
            return mask
        return np.asarray(mask | ties.rounded_otherwise())

    def _ties(self, name: str, got: Array) -> Ties | None:
        """None where float32 rounding has no say in an integer output."""
        problem = self.problem
        dtypes = {tensor.dtype for tensor in problem.call.inputs.values()} - INTEGERS
        applies = dtypes - {"float64", "complex128"} and name not in problem.stored
        return Ties(problem.oracle, name, got) if applies else None

    def baseline(self, name: str) -> Array:
        """The expected values, rounded to the output's dtype."""
        problem, dtype = self.problem, self.problem.call.outputs[name].dtype
        return narrowed(
            problem.expected()[name] if dtype in INTEGERS else self.bound(name).expected, dtype
        )

    def _score(
        self, name: str, got: Array, accepted: Accepted | None, found: dict[str, Any]
    ) -> list[Finding]:
        criteria, names = self.criteria(name), self.scored(name)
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
            detail = f"{name}: its non-finite values are not the expected ones"
            return [Finding("criteria", detail, name)]
        return criteria_breached(name, criteria, scores)

    def _hook_scope(self, hook: Hook, outputs: Tensors) -> dict[str, Any]:
        problem, call = self.problem, self.problem.call
        wanted = [name for name in hook.names if name in call.op.inputs]
        scope = call.scope | hook_tensors(call.op, call.spec, problem.inputs, wanted)
        scope |= {
            "spec": call.spec,
            "out": hook_tensors(call.op, call.spec, outputs, call.op.outputs),
        }
        if "expected" in hook.names:
            expected = problem.oracle.expected
            scope["expected"] = hook_tensors(call.op, call.spec, expected, call.op.outputs)
        floats = [name for name in problem.compared if call.outputs[name].dtype not in INTEGERS]
        roundoffs = (self.tolerance(name).roundoff(call.outputs[name].dtype) for name in floats)
        return scope | {"roundoff": max(roundoffs, default=0.0)}

    def _accepted(self, name: str, hook: Hook, outputs: Tensors) -> Array:
        call = self.problem.call
        with np.errstate(all="ignore"):
            mask = _as_mask(hook(self._hook_scope(hook, outputs)), name)
        return np.array(hook_array(call.op, call.spec, name, mask, "accept"), order="C")

    def _check_invariant(self, invariant: Hook, outputs: Tensors) -> None:
        problem, tensors = self.problem, self.problem.call.outputs
        if any(tensor.size and name not in problem.compared for name, tensor in tensors.items()):
            return
        breach = self._breach(invariant, outputs)
        if not breach:
            return
        true = {n: narrowed(x, tensors[n].dtype) for n, x in problem.oracle.expected.items()}
        if not self._breach(invariant, true):
            raise failure("invariant", f"the invariant {invariant.name} does not hold{breach}")
        self._warn(
            f"the invariant {invariant.name} was not applied, "
            "since the reference's own outputs miss it too"
        )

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


def _as_mask(given: Any, output: str) -> Array:
    """Any other number would count as true, and a difference or a tolerance would accept all."""
    mask = np.asarray(False if given is None else given)
    is_zeros_and_ones = mask.dtype.kind in "iu" and np.isin(mask, (0, 1)).all()
    if mask.dtype != bool and not is_zeros_and_ones:
        raise DeclarationError(
            f"`accept` gives {mask.dtype} for {output}, but must give a mask of the elements "
            "that are right, as a comparison does"
        )
    return mask.astype(bool)


def _finding(mismatch: Mismatch) -> Finding:
    return Finding(
        "values",
        mismatch.describe(),
        mismatch.name,
        patterns=mismatch.patterns(),
        heat_map=mismatch.heat_map(),
    )


def criteria_breached(
    output: str, criteria: tuple[Criterion, ...], scores: dict[str, tuple[float, ...]]
) -> list[Finding]:
    findings = []
    for criterion in criteria:
        name = criterion.name
        for value, threshold in zip(scores[name], criterion[1:], strict=False):
            if breaches(name, value, threshold):
                seen = f"{value:.6e}, over its threshold of {threshold:g}"
                if name == "DIFF4":
                    seen = f"{value:g}: every difference has the same sign"
                findings.append(Finding("criteria", f"{output}: {name} is {seen}", output))
    return findings
