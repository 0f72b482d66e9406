"""Judging one set of outputs: element bounds, the case's criteria, the op's invariants."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import INTEGERS, Array, are_equal, bits, name_of, narrowed, widened
from opcase.arrays.grid import narrow_type_among
from opcase.arrays.neutral import Placed
from opcase.arrays.resident import placed_arrays
from opcase.findings import IN_PADDING, Failure, Finding
from opcase.judge import doubts
from opcase.judge.allowance import REDUCED_PRODUCTS
from opcase.judge.answers.forms import Answers
from opcase.judge.answers.free_order import with_other_ties
from opcase.judge.answers.hooks import OpHooks
from opcase.judge.answers.ties import Ties
from opcase.judge.bound import GROSS, MOST_RMS, Accepted, Bound, Fit
from opcase.judge.declared import declares_error
from opcase.judge.diagnosis import Mismatch
from opcase.judge.excerpts import Excerpt
from opcase.judge.loans import guess_for_like_values
from opcase.judge.problem import Problem
from opcase.judge.scores import breaches, score
from opcase.judge.search import Search
from opcase.judge.standard import Standard, Tolerance
from opcase.ops.accuracy import ONCE, STEPWISE, Accuracy, Criterion
from opcase.ops.reference import Tensors

Scores = dict[str, dict[str, Any]]
# What an output held before the call, where that is known.
Unwritten = Callable[[str], Placed | None]

# Naming the pattern of a mismatch takes several wide copies, so a huge one is shown in part.
_MOST_DIAGNOSED = 1 << 26
_LONG_SUM = 256
_LOSSY = (
    "the reference loses precision: it is given float64 and computes in float32, so the bound is "
    "wider; remove its casts to float32, or enable x64 if it uses JAX"
)
_AT_A_JUMP = (
    "each lies exactly where the reference jumps, as a ReLU's gradient does at 0, "
    "and the kernel takes the other side"
)
_MASKED = "all lie where {} is 0; if results there do not matter, mask them on both sides"
_STORED_NARROW = "all its values fit in 16 bits: was it stored in 16 bits on the way?"
_ROUNDED_STEPS = (
    "the errors are those of a 16-bit intermediate where the reference computes in float32; "
    'if that is meant, declare rounding="{}"'
)
_TIED = (
    "\n  each is an exact tie that the reference breaks the other way; "
    "if both ways are right, say so with the op's `accept`"
)


class Checker:
    """Compares outputs with a problem's right ones."""

    def __init__(
        self,
        problem: Problem,
        standard: Standard,
        declared: Accuracy | None = None,
        warn: Callable[[str], None] = lambda warning: None,
    ) -> None:
        """`declared` is what the kernel says of itself."""
        self.problem, self.standard, self.warn = problem, standard, warn
        self._declared = declared or Accuracy()
        self._bounds: dict[str, Bound] = {}
        # How each float output fitted, the last time that it was judged.
        self._fits: dict[str, Fit] = {}
        # How its variants are likely to fit, by the output, its own fit and the slack.
        self._guesses: dict[tuple[str, Fit, int], Fit | None] = {}
        # The checker of the same call on like values, if there is one.
        self._sibling: Checker | None = None

    def for_problem(self, problem: Problem, *, is_quiet: bool = False) -> "Checker":
        if problem is self.problem:
            return self
        other = Checker(problem, self.standard, self._declared)
        if not is_quiet:
            other.warn = self.warn
        other._sibling = self if problem.sibling is self.problem else None
        return other

    def for_excerpt(self, excerpt: Excerpt) -> "Checker":
        other = self.for_problem(excerpt.problem)
        other._sibling = self._sibling
        return other

    def is_exact(self, name: str) -> bool:
        """Integers have no bound, and nor has a choice, such as the scale of a block of codes."""
        call = self.problem.call
        return call.outputs[name].dtype in INTEGERS or name in call.op.choices

    def criteria(self, name: str) -> tuple[Criterion, ...]:
        return self.standard.criteria or self.problem.criteria.get(name, ())

    def scored(self, name: str) -> list[str]:
        """The whole-tensor scores to report for an output."""
        names = [criterion.name for criterion in self.criteria(name)]
        return sorted({*names, "DIFF1", "DIFF2", "DIFF3"}) if self.standard.all_scores else names

    def compares_nothing(self) -> bool:
        """Whether there are values, and any at all would pass."""
        outputs = self.problem.outputs
        return any(tensor.size for tensor in outputs.values()) and not any(
            self.standard.checks("bound") or self.criteria(name) or outputs[name].dtype in INTEGERS
            for name in self.problem.compared
        )

    def tolerance(self, name: str) -> Tolerance:
        call = self.problem.call
        dtype = call.outputs[name].dtype
        declared = self._declared.of_output(name, dtype)
        if call.op.stated.copies and declared.rtol is None:
            declared = replace(declared, rtol=0.0)
        accuracy = declared.overridden_by(self.standard.accuracy.of_output(name, dtype))
        if self.problem.is_variant and not accuracy.rounding:  # whose steps may cancel far more
            accuracy = replace(accuracy, rounding=STEPWISE)
        limits = {c.name: max(c.threshold, c.imaginary_threshold, 0) for c in self.criteria(name)}
        return Tolerance(
            **accuracy.stated(),
            threshold=max(limits.get("DIFF1", 0), limits.get("DIFF2", 0), limits.get("DIFF3", 0)),
            absolute_threshold=limits.get("DIFF3_2", 0),
            has_free_ties=self.problem.is_variant,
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
        if self.problem.call.op.random:  # one call shows no distribution; see sampling.py
            return
        try:
            self._judge(outputs, unwritten, scores)
        except Failure as error:
            if error.finding.cause != "values" or not self._passes_with_other_ties(outputs, scores):
                raise

    def _passes_with_other_ties(self, outputs: Tensors, scores: Scores | None) -> bool:
        may_round = all(self.tolerance(name).level != ONCE for name in self.problem.compared)
        for other in with_other_ties(self.problem, outputs, may_round):
            with suppress(Failure):
                self.for_problem(other).judge(outputs, scores=scores)
                self._fits.clear()
                return True
        return False

    def _judge(self, outputs: Tensors, unwritten: Unwritten, scores: Scores | None) -> None:
        outputs = self.settled(outputs)
        findings: list[Finding] = []
        # A wrong choice comes first, as it explains what follows from it.
        for name in sorted(
            self.problem.compared, key=lambda n: n not in self.problem.call.op.choices
        ):
            found: dict[str, Any] = {}
            accepted = self.accepted(name, outputs)
            if self.is_exact(name):
                if not self._is_the_references(name, outputs):
                    accepted = cache(partial(self._other_integers, name, outputs[name], accepted))
                    findings += self._exact(name, outputs[name], accepted, unwritten)
            elif self.standard.checks("bound"):
                findings += self._within_bound(
                    name, self.placed(outputs, name), accepted, unwritten
                )
                found["margin"] = self._fits[name].margin
            if scores is not None:
                scores[name] = found
                if self.scored(name):
                    findings += self._score(name, outputs[name], accepted, found)
        if findings:
            first, *others = sorted(findings, key=lambda finding: finding.cause != "values")
            raise Failure(first._replace(others=tuple(others)))
        self._judge_with_scales_fixed(outputs)
        if self.standard.checks("invariants") and self.problem.compared:
            for invariant in self.problem.call.op.invariants:
                OpHooks(self.problem, self._roundoff()).check(invariant, outputs, self.warn)

    def placed(self, outputs: Tensors, name: str) -> Placed:
        """A float output beside its expected values, with no more than one copy for that."""
        is_on_host = neutral.is_on_host(self.bound(name).allowance.sizes.flat)
        return outputs[name] if is_on_host else placed_arrays(outputs)[name]

    def _is_the_references(self, name: str, outputs: Tensors) -> bool:
        """Whether an exact output is right at first sight, where it lies."""
        got = placed_arrays(outputs)[name]
        if name in self.problem.stored or neutral.is_on_host(got):
            return False
        expected = neutral.like(self.problem.oracle.exact[name], got)
        return neutral.same_bits(got, neutral.narrowed(expected, neutral.dtype_name(got)))

    def _judge_with_scales_fixed(self, outputs: Tensors) -> None:
        """Near a tie the bound allows the codes of either scale, but only one's are right."""
        problem = self.problem
        names = {*problem.call.op.choices} & {*problem.compared} - {*problem.inputs}
        scales = {n: outputs[n] for n in names if problem.outputs[n].dtype not in INTEGERS}
        if scales and not problem.stored:
            self._judge_as(problem.with_inputs({**problem.inputs, **scales}), outputs)

    def settled(self, outputs: Tensors) -> Tensors:
        """In the reference's form, where there are many right ones. Raises Failure."""
        if not self.problem.call.op.has_many_forms or self.problem.call.fault:
            return outputs
        hooks = OpHooks(self.problem, self._roundoff())
        return Answers(self.problem, hooks, self._right_integers, self._judge_as).settled(outputs)

    def _judge_as(self, problem: Problem, outputs: Tensors) -> None:
        self.for_problem(problem).judge(outputs)

    def _right_integers(self, name: str, outputs: Tensors) -> Array:
        others = self._other_integers(name, outputs[name], self.accepted(name, outputs))
        return np.asarray(others | are_equal(outputs[name], self.baseline(name)))

    def accepted(self, name: str, outputs: Tensors) -> Accepted | None:
        """What the op's `accept` says of an output, worked out only if it is asked for."""
        hook = self.problem.call.op.accept.get(name)
        if hook is None:
            return None
        return cache(
            lambda: OpHooks(self.problem, self._roundoff()).mask(name, hook, outputs, "accept")
        )

    def warn_of_loose_bounds(self) -> None:
        """For outputs that have just passed."""
        for name, fit in self._fits.items() if self.standard.checks("weak") else ():
            if share := doubts.looseness(self.bound(name), fit):
                self.warn(
                    f"the bound of {name} is {share:.0%} of its values, so a pass says little; "
                    "add a case with shorter sums, or data that is less alike or cancels less"
                )

    def doubts_precision(self) -> bool:
        """Whether a wide output that has just passed may hide 16-bit roundings.

        They cancel in a long sum, and pass easily where chance has widened the bound.
        """
        longest = max(self.problem.oracle.sizes.values(), default=0)
        return any(
            fit.effort.sums
            or fit.rms > MOST_RMS
            or longest >= _LONG_SUM * self.problem.outputs[name].size
            for name, fit in self._fits.items()
            if not self.bound(name).has_levels
        ) and not any(
            declares_error(each) or each.is_plain for each in map(self.tolerance, self._fits)
        )

    def levels(self, outputs: Tensors) -> dict[str, str]:
        """For outputs that have just passed: the tightest level of rounding of each narrow one."""
        return {
            name: Search(
                self.bound(name), self.placed(outputs, name), self.accepted(name, outputs)
            ).tightest_level(fit)
            for name, fit in self._fits.items()
            if self.bound(name).has_levels
        }

    def _within_bound(
        self, name: str, got: Placed, accepted: Accepted | None, unwritten: Unwritten
    ) -> list[Finding]:
        bound = self.bound(name)
        search = Search(bound, got, accepted)
        fit = self._fits[name] = search.best_fit(self._quick_fits(name, search))
        if is_lossy := doubts.has_lossy_reference(bound, fit):
            self.warn(_LOSSY)
        if fit.passes:
            self._say_what_passed(name, bound, fit)
            return []
        ratios, allowed = bound.details(got, fit, accepted)
        scatter = fit.rms if fit.is_scattered else 0.0
        got, expected = neutral.like(got, ratios), bound.allowance.sizes.flat.reshape(ratios.shape)
        finding = _finding(Mismatch(name, got, expected, ratios, allowed, unwritten(name), scatter))
        errors = bound.errors(got, ratios > 1)
        if is_lossy and doubts.is_within_lossy_error(bound, errors):
            return [finding._replace(cause="reference", detail=f"{_LOSSY}\n{finding.detail}")]
        lines = [finding.detail]
        if bound.is_stored_narrow(got):
            lines.append(_STORED_NARROW)
        if doubts.are_at_jumps(bound, errors, ratios > 1):
            lines.append(_AT_A_JUMP)
        if mask := doubts.padding_around(self.problem.oracle, got, expected, ratios > 1):
            finding = finding._replace(kind=IN_PADDING)
            lines.append(_MASKED.format(mask))
        if looser := search.looser_level(fit):
            pinned = self.tolerance(name).rounding
            lines.append(
                f'it meets rounding="{looser}", but is held to "{pinned}"'
                if pinned
                else _ROUNDED_STEPS.format(looser)
            )
        return [finding._replace(detail="\n  ".join(lines))]

    def _quick_fits(self, name: str, search: Search) -> Iterator[Fit | None]:
        """As the output fitted on like values, or as its excerpt does. These cost few runs."""
        sibling, problem = self._sibling, self.problem
        if sibling is None or sibling.fit(name).level == ONCE:
            yield search.as_guessed(Fit())
        if sibling and name in sibling.fitted:
            key = name, sibling.fit(name), GROSS if problem.is_extreme else 1
            if key not in sibling._guesses:
                sibling._guesses[key] = guess_for_like_values(sibling.bound(name), *key[1:])
            yield search.as_guessed(sibling._guesses[key])
        if problem.excerpt:
            yield from search.as_in(problem.excerpt)

    def _say_what_passed(self, name: str, bound: Bound, fit: Fit) -> None:
        if fit.level == REDUCED_PRODUCTS:
            types = " or ".join(sorted(set(self.problem.oracle.reduced_products.values())))
            self.warn(
                f"{name} has the accuracy of {types.replace('tf32', 'TF32')}, which passes only "
                "because this process's settings give that to the reference's products too"
            )
        if bound.overflow.has_unjudged:
            self.warn(
                f"the reference overflows on the way to some elements of {name}, even in float64, "
                "so any finite value passes there"
            )

    @property
    def fitted(self) -> list[str]:
        """The outputs whose bounds were applied, to the reference's own answer."""
        return list(self._fits)

    def fit(self, name: str) -> Fit:
        """With the bound switched off, nothing has been fitted."""
        return self._fits.get(name, Fit())

    def _exact(
        self, name: str, got: Array, accepted: Accepted | None, unwritten: Unwritten
    ) -> list[Finding]:
        expected = self.baseline(name)
        # A bool that was never written is neither 0 nor 1.
        wrong = np.asarray(~are_equal(got.view(np.uint8) if got.dtype == bool else got, expected))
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
        ratios = np.where(wrong, np.abs(got.astype(float) - expected.astype(float)) + 2, 0)
        ratios, nothing = np.nan_to_num(ratios, nan=np.inf), np.zeros(got.shape)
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
        mask = mask | ties.rounded_otherwise()
        return np.asarray(mask | ties.exact if self.problem.is_variant else mask)

    def _ties(self, name: str, got: Array) -> Ties | None:
        """None where float32 rounding has no say in an integer output, or has had it."""
        problem = self.problem
        dtypes = {tensor.dtype for tensor in problem.call.inputs.values()} - INTEGERS
        applies = dtypes - {"float64", "complex128"} and name not in problem.stored
        if not applies or name in problem.call.op.answer_axes:
            return None
        is_stepwise = self.tolerance(name).level != ONCE
        return Ties(problem.oracle, name, got, narrow_type_among(dtypes) if is_stepwise else None)

    def baseline(self, name: str) -> Array:
        """The expected values, rounded to the output's dtype."""
        problem, dtype = self.problem, self.problem.call.outputs[name].dtype
        return narrowed(
            problem.expected()[name] if self.is_exact(name) else self.bound(name).expected, dtype
        )

    def _score(
        self, name: str, got: Array, accepted: Accepted | None, found: dict[str, Any]
    ) -> list[Finding]:
        criteria, names = self.criteria(name), self.scored(name)
        baseline, is_integer = self.baseline(name), self.is_exact(name)
        if accepted is not None:
            outside = (
                got != baseline
                if is_integer
                else neutral.to_host(self.bound(name).details(got, self.fit(name))[0] > 1)
            )
            baseline = np.where(outside & accepted(), got, baseline) if outside.any() else baseline
        scores = score(got, baseline, {*names, "DIFF3_2"})
        if not is_integer and criteria_breached(name, criteria, scores):
            baseline = self._with_float32_results(name, got, baseline)
            scores = score(got, baseline, {*names, "DIFF3_2"})
        if not np.isfinite(scores["DIFF3_2"]).all() or (
            not is_integer and criteria_breached(name, criteria, scores)
        ):
            kept = ~self.bound(name).unscorable(got, self.fit(name))
            scores = score(got[kept], baseline[kept], {*names, "DIFF3_2"})
        found |= {n: scores[n][0] if len(scores[n]) == 1 else list(scores[n]) for n in names}
        if not np.isfinite(scores["DIFF3_2"]).all():
            if found.get("margin", 0) > 1:
                return []
            detail = f"{name}: its non-finite values are not the expected ones"
            return [Finding("criteria", detail, name)]
        return criteria_breached(name, criteria, scores)

    def _with_float32_results(self, name: str, got: Array, baseline: Array) -> Array:
        """A threshold of 0 was written against a float32 baseline, so that is right too."""
        oracle, dtype = self.problem.oracle, name_of(got.dtype)
        is_exact = any(c.threshold == 0 and c.name != "DIFF4" for c in self.criteria(name))
        is_wide = dtype in ("float64", "complex128")
        if not is_exact or is_wide or name in self.problem.stored or name not in oracle.single:
            return baseline
        return np.where(got == narrowed(oracle.single[name], dtype), got, baseline)

    def _roundoff(self) -> float:
        """The largest relative error of one operation, which the op's hooks may ask for."""
        dtypes = {name: self.problem.call.outputs[name].dtype for name in self.problem.compared}
        floats = {name: dtype for name, dtype in dtypes.items() if not self.is_exact(name)}
        return max((self.tolerance(n).roundoff(dtype) for n, dtype in floats.items()), default=0.0)


def _finding(mismatch: Mismatch) -> Finding:
    return Finding(
        "values",
        mismatch.describe(),
        mismatch.name,
        patterns=mismatch.patterns(),
        stray_nan=mismatch.stray_nan(),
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
