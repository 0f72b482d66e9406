"""Timing kernels, with their outputs checked before and after."""

import gc
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opcase.arrays.dtypes import DTYPES
from opcase.call.buffer import Placement
from opcase.case.plan import Plan
from opcase.errors import Refusal, Skip
from opcase.findings import Failure, Stage, failure
from opcase.generate.problems import expected_refusal
from opcase.judge.checker import Checker
from opcase.judge.problem import Problem
from opcase.ops.kernel import Kernel
from opcase.options import HOST
from opcase.records import Result, Test
from opcase.session.plugins import usable_kernel
from opcase.session.session import Announce, Session
from opcase.session.tasks.dump import Witness
from opcase.trial import trial
from opcase.trial.caller import frame_for
from opcase.trial.rules import Rules, owed_refusal

_WARM_UP_CALLS = 3
_FEWEST_ROUNDS = 9
_MOST_ROUNDS = 2000
_TIMED = "while it was being timed"


class Stopwatch:
    """Calls a kernel again and again on the same buffers, with no checks in between."""

    def __init__(self, problem: Problem, kernel: Kernel, rules: Rules, announce: Announce) -> None:
        self._checker, self._announce = Checker(problem, rules, kernel), announce
        self._frame = frame_for(kernel, problem.call, rules, Placement(guards_allocations=False))
        self._frame.load(problem.inputs)
        self._returned: Any = None
        self._frame.timer = self._frame.device.timer()

    @property
    def uses_device_timer(self) -> bool:
        return self._frame.timer is not None

    def lap(self) -> float:
        self._frame.restore_in_place()
        self._announce(Stage(words=_TIMED))
        try:
            with _prefixed(f"{_TIMED}, "):
                self._returned = self._frame.launch()
        except Refusal as refusal:
            raise failure("exception", f"{_TIMED}, the kernel raised {refusal!r}") from None
        finally:
            self._announce(None)
        return (self._frame.timer or self._frame).seconds

    def check_last(self) -> None:
        with _prefixed("after timing:\n"):
            self._checker.judge(self._frame.collect(self._returned))


@contextmanager
def _prefixed(words: str) -> Iterator[None]:
    try:
        yield
    except Failure as error:
        raise Failure(error.finding._replace(detail=words + error.finding.detail)) from None


def bench(session: Session, test: Test) -> Result:
    plan, result = session.plan(test), Result.of(test)
    if expected_refusal(plan):
        raise Skip("a refusal case is not timed")
    watches, contestants = {}, _contestants(session, test)
    for kernel, rules in contestants:
        variations = session.variations(test)
        problem = variations.problem
        checked = trial.run(problem, kernel, rules, variations, Witness(session.announce))
        for warning in checked.warnings:
            result.warn(warning)
        with _prefixed(f"{kernel.backend}: "):
            if checked.finding:
                raise Failure(checked.finding)
            watches[kernel.backend] = Stopwatch(problem, kernel, rules, session.announce)
    laps = _take_turns(watches, session.options.bench_seconds)
    timings = {backend: _summary(seconds, plan) for backend, seconds in laps.items()}
    for backend, watch in watches.items():
        if watch.uses_device_timer:
            timings[backend]["device_timer"] = 1
    if not any(kernel.uses_device for kernel, _ in contestants) and session.options.device != HOST:
        result.extras["on_host"] = True
    first = next(iter(timings.values()))["median"]
    result.extras["timings"] = {
        backend: timing | {"speed_up": first / timing["median"]}
        for backend, timing in timings.items()
    }
    return result


def _contestants(session: Session, test: Test) -> list[tuple[Kernel, Rules]]:
    plan, found, reasons = session.plan(test), [], []
    for backend in session.backends:
        settings = session.configured.settings(test._replace(backend=backend), plan)
        rules = session.rules(settings)
        try:
            settings.raise_if_skipped()
            if settings.xfail is not None:
                raise Skip(settings.xfail or "the case is expected to fail")
            kernel = usable_kernel(plan.op, backend, session.options)
            if not session.kernel_to_test(plan.op, backend):
                raise Skip(f"no kernel of yours is for {plan.op.name}")
            if refusal := owed_refusal(plan, kernel, rules):
                raise Skip(refusal.reason)
        except Skip as skip:
            reasons.append(f"{backend}: {skip}")
        else:
            found.append((kernel, rules))
    if not found:
        raise Skip("; ".join(reasons))
    return found


def _take_turns(watches: dict[str, Stopwatch], seconds_each: float) -> dict[str, list[float]]:
    """Turns, in alternating order, spread the machine's drift over all backends."""
    laps: dict[str, list[float]] = {backend: [] for backend in watches}
    order, deadline = list(watches), time.perf_counter() + seconds_each * len(watches)
    gc.collect()
    for turn in range(_WARM_UP_CALLS + _MOST_ROUNDS):
        if turn >= _WARM_UP_CALLS + _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        order.reverse()
        for backend in order:
            with _prefixed(f"{backend}: "):
                laps[backend].append(watches[backend].lap())
    for backend, watch in watches.items():
        with _prefixed(f"{backend}: "):
            watch.check_last()
    return {backend: seconds[_WARM_UP_CALLS:] for backend, seconds in laps.items()}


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
    moved = node.theory_io_size or sum(DTYPES[t.dtype].bytes_for(t.size) for t in tensors)
    return float(moved), float(node.theory_compute_ops or plan.work())


def mean_and_variation(seconds: list[float]) -> tuple[float, float]:
    """The mean in microseconds, and the standard deviation as a share of it."""
    mean = statistics.fmean(seconds)
    return mean * 1e6, statistics.pstdev(seconds) / mean


def timing_properties(seconds: list[float]) -> dict[str, str]:
    mean, variation = mean_and_variation(seconds)
    return {"mean_time_us": f"{mean:.6g}", "time_cv": f"{variation:.3g}"}
