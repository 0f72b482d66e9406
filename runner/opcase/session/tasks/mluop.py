"""What --compat=mluop does in a test: mluop_gtest's verdict, weak spots included, and report."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from opcase.arrays.dtypes import DTYPES, INTEGERS, Array, narrowed, widened
from opcase.case.plan import Plan
from opcase.errors import CaseError
from opcase.judge.answers.hooks import OpHooks
from opcase.judge.checker import Checker, criteria_breached
from opcase.judge.scores import IGNORED, score
from opcase.ops.reference import Tensors
from opcase.records import Result, Test
from opcase.session.tasks.bench import mean_and_variation, work_of

_UNKNOWN = -1
_UNMEASURED = (
    "io_efficiency_mlu",
    "compute_efficiency_mlu",
    "baseline_mlu_hw_time_mlu",
    "thistime_mlu_hw_time_mlu",
    "hardware_time_promotion_mlu",
    "hardware_time_promotion_ratio_mlu",
)


def take_upstreams_verdict(checker: Checker, outputs: Tensors, result: Result) -> None:
    """Replace our verdict on the first call's outputs, and warn where it differs."""
    ours = result.message
    result.excuse()
    result.scores.clear()
    findings = []
    for name in checker.problem.compared:
        scores = _scores(checker, name, outputs)
        result.scores[name] = {n: v[0] if len(v) == 1 else list(v) for n, v in scores.items()}
        findings += criteria_breached(name, checker.criteria(name), scores)
    if findings:
        first, *others = findings
        result.record(first._replace(others=tuple(others)))
    if findings and not ours:
        result.warn("without --compat=mluop this test would pass")
    if ours and not findings:
        result.warn(f"without --compat=mluop this test would fail: {ours}")


def _scores(checker: Checker, name: str, outputs: Tensors) -> dict[str, tuple[float, ...]]:
    problem, criteria, got = checker.problem, checker.criteria(name), outputs[name]
    if not criteria:
        raise CaseError(f"{name} has no criteria, which --compat=mluop needs")
    dtype, baselines = problem.call.outputs[name].dtype, problem.stored
    if name not in baselines:
        single = DTYPES[dtype].part.name != "float64" and problem.oracle.single
        baselines = single or problem.oracle.expected
    baseline = narrowed(baselines[name], dtype)
    if hook := problem.call.op.unspecified.get(name):
        hooks = OpHooks(problem, 0.0, {**problem.oracle.expected, **baselines})
        got = np.where(hooks.mask(name, hook, outputs, "unspecified"), baseline, got)
    if dtype in INTEGERS:
        got, baseline = got.astype(np.float32), baseline.astype(np.float32)
    names = checker.scored(name)
    exact = all(criterion.threshold == 0 for criterion in criteria if criterion.name != "DIFF4")
    scores = score(got, baseline, sorted(names))
    if (forced := _non_finite_score(got, baseline, exact)) is not None:
        return {n: (IGNORED if n == "DIFF4" and not forced else forced,) for n in scores}
    return scores


def _is_finite(values: Array) -> Array:
    return np.isfinite(values if values.dtype.kind in "fc" else widened(values))


def _non_finite_score(got: Array, baseline: Array, exact: bool) -> float | None:
    """One agreeing NaN or infinity makes every score 0, unless every threshold is 0."""
    is_odd = ~(_is_finite(got) & _is_finite(baseline))
    ours, theirs = (widened(side[is_odd]).view(np.float64) for side in (got, baseline))
    odd = ~np.isfinite(ours) | ~np.isfinite(theirs)
    if not np.array_equal(ours[odd], theirs[odd], equal_nan=True):
        return sys.float_info.max
    return 0.0 if odd.any() and not exact else None


def properties(plan: Plan, test: Test, result: Result, seconds: list[float]) -> dict[str, str]:
    """All that mluop_gtest reports of a test, in its order."""
    node, name, (moved, operations) = plan.draft.node, Path(test.file).name, work_of(plan)
    mean, variation = mean_and_variation(seconds)

    def noted(field: str) -> float:
        return float(getattr(node, field)) if node.HasField(field) else _UNKNOWN

    found: dict[str, Any] = {
        "caseId": name,
        "test_case_issue_key": "",
        "op_name": plan.op.name,
        "case_path": test.file,
        "hardware_time_base": _UNKNOWN,
        name: _UNKNOWN,
        "workspace_size_mlu": _UNKNOWN,
        "hardware_time_mlu": mean,
        "hardware_time_cv_mlu": variation,
        "hardware_time_mlu_by_layer": _UNKNOWN,
        "kernel_names_mlu": test.backend,
        "interface_time_mlu": mean,
        **dict.fromkeys(_UNMEASURED, _UNKNOWN),
        "workspace_size_gpu": noted("workspace_size"),
        "hardware_time_gpu": noted("latency"),
        "io_efficiency_gpu": noted("io_efficiency"),
        "compute_efficiency_gpu": noted("efficiency"),
        "theory_ops": operations or _UNKNOWN,
        "theory_ios": moved,
        "compute_force": _UNKNOWN,
        "io_bandwidth": _UNKNOWN,
    }
    for output, scores in result.scores.items():
        listed = plan.draft.outputs.get(output)
        label = listed.entry.id if listed and listed.entry is not None else output
        for criterion, value in scores.items():
            real_part = value[0] if isinstance(value, list) else value
            found[f"{label}_error_{criterion.lower()}"] = real_part
    return {key: value if isinstance(value, str) else f"{value:g}" for key, value in found.items()}
