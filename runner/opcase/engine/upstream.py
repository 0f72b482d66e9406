"""The verdict that mluop_gtest would give, weak spots included."""

import sys
from typing import Any

import numpy as np

from opcase.engine.checker import Checker, Scores, criteria_breached
from opcase.errors import CaseError, Failure
from opcase.judge.scores import IGNORED, score
from opcase.ops.dtypes import INTEGERS, Array, narrowed, widened
from opcase.ops.reference import Tensors


def judge_as_upstream(checker: Checker, outputs: Tensors, scores: Scores) -> None:
    subject, problems = checker.subject, []
    for name in subject.compared:
        criteria, dtype = checker.criteria(name), subject.plan.outputs[name].dtype
        if not criteria:
            raise CaseError(f"{name} has no criteria, which --compat=mluop needs")
        baseline = subject.stored.get(name)
        if baseline is None:
            single = dtype not in ("float64", "complex128") and subject.oracle.single
            baseline = (single or subject.oracle.expected)[name]
        got, baseline = outputs[name], narrowed(baseline, dtype)
        if dtype in INTEGERS:
            got, baseline = got.astype(np.float32), baseline.astype(np.float32)
        names = {criterion.name for criterion in criteria}
        extra = {"DIFF1", "DIFF2", "DIFF3"} if subject.options.all_criteria else set()
        found = score(got, baseline, sorted(names | extra))
        exact = all(criterion.threshold == 0 for criterion in criteria if criterion.name != "DIFF4")
        if (forced := _non_finite_score(got, baseline, exact)) is not None:
            found = {n: (IGNORED if n == "DIFF4" and not forced else forced,) for n in found}
        shown: dict[str, Any] = {n: v[0] if len(v) == 1 else list(v) for n, v in found.items()}
        scores[name] = shown
        problems += criteria_breached(name, criteria, found)
    if problems:
        raise Failure("criteria", "\n".join(problems))


def _non_finite_score(got: Array, baseline: Array, exact: bool) -> float | None:
    """One agreeing NaN or infinity makes every score 0, unless every threshold is 0."""
    ours, theirs = (widened(side).reshape(-1).view(np.float64) for side in (got, baseline))
    odd = ~np.isfinite(ours) | ~np.isfinite(theirs)
    if not np.array_equal(ours[odd], theirs[odd], equal_nan=True):
        return sys.float_info.max
    return 0.0 if odd.any() and not exact else None
