"""Timing kernels, with their outputs checked before and after."""

import gc
import statistics
import time
from pathlib import Path
from typing import Any

from opcase.call.frame import Frame
from opcase.case.plan import Plan
from opcase.engine.subject import expected_refusal
from opcase.engine.trial import Trial
from opcase.errors import Failure, Skip
from opcase.harness.plugins import usable_kernel
from opcase.harness.session import Session
from opcase.ops.dtypes import numpy_dtype
from opcase.records import Result, Test

_WARM_UP_CALLS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 2000


class _Stopwatch:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.seconds = trial, list[float]()
        self._frame: Frame = trial.frame()
        self._frame.load(trial.subject.inputs)
        self._returned: Any = None

    def lap(self) -> None:
        self._frame.restore_in_place()
        self.trial.announce("while it was being timed")
        try:
            started = time.perf_counter()
            returned = self._frame.launch()
            self.seconds.append(time.perf_counter() - started)
        except Exception as error:
            raise Failure(
                "exception", f"while it was being timed, the kernel raised {error!r}"
            ) from None
        finally:
            self.trial.announce(None)
        self._returned = returned

    def check_last(self) -> None:
        try:
            self.trial.checker.judge(self._frame.collect(self._returned).outputs)
        except Failure as failure:
            raise Failure(failure.cause, f"after timing:\n{failure}", **failure.extras) from None


def bench(session: Session, test: Test, result: Result) -> None:
    plan = session.plan(test)
    result.point = session.cases.sweep(test).labels(test.point)
    if expected_refusal(plan):
        raise Skip("a refusal case is not timed")
    trials = _trials(session, test, result)
    backend = ""
    try:
        for backend in trials:
            trials[backend].expect_outputs()
        watches = {backend: _Stopwatch(trial) for backend, trial in trials.items()}
        deadline = time.perf_counter() + session.options.bench_seconds * len(watches)
        gc.collect()
        for lap in range(_WARM_UP_CALLS + _MOST_ROUNDS):
            if lap >= _WARM_UP_CALLS + _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            # Taking turns, in alternating order, spreads the machine's drift over all backends.
            for backend in list(watches)[:: 1 if lap % 2 else -1]:
                watches[backend].lap()
        for backend in watches:
            watches[backend].check_last()
    except Failure as failure:
        raise Failure(failure.cause, f"{backend}: {failure}", **failure.extras) from None
    timings = {
        name: _summary(watch.seconds[_WARM_UP_CALLS:], plan) for name, watch in watches.items()
    }
    first = next(iter(timings.values()))["median"]
    result.scores.clear()
    result.extras["timings"] = {
        n: t | {"speed_up": first / t["median"]} for n, t in timings.items()
    }


def _trials(session: Session, test: Test, result: Result) -> dict[str, Trial]:
    plan, trials, reasons = session.plan(test), {}, []
    for backend in session.backends:
        settings = session.configured.settings(test._replace(backend=backend), plan)
        try:
            kernel = usable_kernel(plan.op, backend, session.options)
            if reason := settings.skip or settings.xfail or kernel.rules_out(plan.spec, plan.scope):
                raise Skip(reason)
        except Skip as skip:
            reasons.append(f"{backend}: {skip}")
        else:
            trials[backend] = Trial(
                session.subject(test), kernel, settings, result, session.announce
            )
    if not trials:
        raise Skip("; ".join(reasons))
    return trials


def _summary(seconds: list[float], plan: Plan) -> dict[str, float]:
    lower, median, upper = statistics.quantiles(seconds, n=4)
    moved, operations = work_of(plan)
    return {
        "median": median,
        "spread": upper - lower,
        "calls": len(seconds),
        "gb_per_second": moved / median / 1e9,
        "gflop_per_second": operations / median / 1e9,
    }


def work_of(plan: Plan) -> tuple[float, float]:
    """Bytes moved and operations done by one call. Operations are 0 if nobody declares them."""
    node, tensors = plan.draft.node, (*plan.inputs.values(), *plan.outputs.values())
    moved = node.theory_io_size or sum(t.size * numpy_dtype(t.dtype).itemsize for t in tensors)
    declared = plan.op.work(plan.scope | {"spec": plan.spec}) if plan.op.work else 0
    return float(moved), float(node.theory_compute_ops or declared)


def record_performance(trial: Trial) -> None:
    """--perf_repeat's timings, and under --compat=mluop all of mluop_gtest's properties."""
    result, plan, options = trial.result, trial.subject.plan, trial.subject.options
    seconds = [result.extras["call_seconds"]]
    if options.perf_repeat > 1:
        watch = _Stopwatch(trial)
        for _ in range(options.perf_repeat):
            watch.lap()
        seconds = watch.seconds
    mean = statistics.fmean(seconds)
    variation = statistics.pstdev(seconds) / mean
    if not options.compat:
        result.properties |= {"mean_time_us": f"{mean * 1e6:.6g}", "time_cv": f"{variation:.3g}"}
        return
    node, name, (moved, operations) = plan.draft.node, Path(result.file).name, work_of(plan)

    def noted(field: str) -> float:
        return float(getattr(node, field)) if node.HasField(field) else -1

    unknown = -1
    properties = {
        "caseId": name,
        "test_case_issue_key": "",
        "op_name": plan.op.name,
        "case_path": result.file,
        "hardware_time_base": unknown,
        name: unknown,
        "workspace_size_mlu": unknown,
        "hardware_time_mlu": mean * 1e6,
        "hardware_time_cv_mlu": variation,
        "hardware_time_mlu_by_layer": unknown,
        "kernel_names_mlu": result.backend,
        "interface_time_mlu": mean * 1e6,
        **dict.fromkeys(_UNMEASURED, unknown),
        "workspace_size_gpu": noted("workspace_size"),
        "hardware_time_gpu": noted("latency"),
        "io_efficiency_gpu": noted("io_efficiency"),
        "compute_efficiency_gpu": noted("efficiency"),
        "theory_ops": operations or unknown,
        "theory_ios": moved,
        "compute_force": unknown,
        "io_bandwidth": unknown,
    }
    for output, scores in result.scores.items():
        listed = plan.draft.outputs.get(output)
        label = listed.entry.id if listed and listed.entry is not None else output
        for criterion, value in scores.items():
            properties[f"{label}_error_{criterion.lower()}"] = (
                value[0] if isinstance(value, list) else value
            )
    result.properties |= {k: v if isinstance(v, str) else f"{v:g}" for k, v in properties.items()}


_UNMEASURED = (
    "io_efficiency_mlu",
    "compute_efficiency_mlu",
    "baseline_mlu_hw_time_mlu",
    "thistime_mlu_hw_time_mlu",
    "hardware_time_promotion_mlu",
    "hardware_time_promotion_ratio_mlu",
)
