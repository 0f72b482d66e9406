"""Other ways to make the same call, each of which a right kernel survives.

A new rerun is a function here that yields its calls, and its line in `RERUNS`. The function sees
the problem and the frame of the first call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from opcase.call.buffer import Placement
from opcase.call.frame import Frame
from opcase.engine.problem import Problem
from opcase.engine.rules import Rules
from opcase.errors import DeclarationError
from opcase.findings import Stage
from opcase.ops import binding
from opcase.ops.call import Call
from opcase.ops.dtypes import INTEGERS, Array, narrowed, widened
from opcase.ops.frameworks import FRAMEWORKS
from opcase.ops.reference import Tensors, hook_array, hook_tensors
from opcase.ops.rng import Rng
from opcase.ops.spec import block_of, styled_strides

# The plain repeat comes first, and is the trial's own, since it also compares bits.
REPEAT = Stage("repeat", "on the rerun with the same inputs")
FRESH_DATA = "fresh-data"
_OTHER_INDEX = {"int32": "int64", "int64": "int32"}


@dataclass(frozen=True)
class Rerun:
    """One more call, told by how it differs from the first."""

    # Completes "on the rerun ...".
    label: str
    # A problem with other right outputs.
    problem: Problem | None = None
    # Other values that leave the right outputs as they are.
    changed_inputs: Tensors = field(default_factory=dict)
    # What to lay out in new buffers, and where. Without it the first call's buffers are used.
    call: Call | None = None
    placement: Placement = field(default_factory=Placement)
    # What to do about a failure, where it may be no bug.
    advice: str = ""
    # What a crash means.
    crash_hint: str = ""
    # Is called on a failure, and raises if the rerun itself was unfair.
    check_premise: Callable[[], None] = lambda: None


def _fresh_data(problem: Problem, first: Frame) -> Iterator[Rerun]:
    try:
        other = problem.with_other_data
        if other is None or not problem.inputs:
            return
        has_new_nan = _has_nan(other.expected()) and not _has_nan(problem.expected())
    except Exception:  # the other values are outside the op's domain
        return
    if not has_new_nan:
        yield Rerun("with other data at the same addresses", problem=other)


def _has_nan(outputs: Tensors) -> bool:
    return any(x.dtype.kind in "fc" and np.isnan(x).any() for x in outputs.values())


def _unread(problem: Problem, first: Frame) -> Iterator[Rerun]:
    call, changed = problem.call, dict[str, Array]()
    if call.shared_inputs:
        return
    for name, hook in call.op.unread.items():
        tensor = call.spec[name]
        if tensor is None or tensor.dtype in INTEGERS or tensor.strides or not tensor.size:
            continue
        scope = call.scope | hook_tensors(call.op, call.spec, problem.inputs, hook.names)
        marked = np.asarray(hook(scope | {"spec": call.spec}), bool)
        mask = hook_array(call.op, call.spec, name, marked, "unread")
        if mask.any():
            junk = np.array(np.nan)
            if not first.kernel.nan_safe:
                junk = Rng("unread", name).uniform(-20, 20, tensor.shape)
            changed[name] = np.where(mask, narrowed(junk, tensor.dtype), problem.inputs[name])
    if changed:
        yield Rerun(
            f"with other values in the unread part of {' and '.join(changed)}",
            changed_inputs=changed,
            check_premise=partial(_check_reference_ignores, problem, changed),
        )


def _check_reference_ignores(problem: Problem, changed: Tensors) -> None:
    again = problem.with_inputs({**problem.inputs, **changed}).oracle.expected
    for name in problem.compared:
        first, second = widened(problem.oracle.expected[name]), widened(again[name])
        if (np.isfinite(second) & ~np.isclose(first, second, rtol=1e-6, atol=1e-9)).any():
            raise DeclarationError(
                f"`unread` marks elements of {' or '.join(changed)} on which {name} depends"
            )


def _strided(problem: Problem, first: Frame) -> Iterator[Rerun]:
    call, framework = problem.call, FRAMEWORKS[first.kernel.framework]
    if not (first.kernel.strides and framework.sees_memory):
        return
    padded = {
        name: replace(tensor, strides=styled_strides(tensor.shape, "padded"))
        for name, tensor in call.spec.items()
        if tensor and tensor.size and not tensor.strides and not block_of(tensor)
    }
    yield Rerun(
        "with strided buffers",
        call=replace(call, spec=call.spec | padded),
        advice=f"if the kernel takes dense tensors only, {framework.dense_only}",
    )


def _misaligned(problem: Problem, first: Frame) -> Iterator[Rerun]:
    if not first.kernel.alignment and FRAMEWORKS[first.kernel.framework].sees_memory:
        yield Rerun(
            "with misaligned buffers",
            call=problem.call,
            placement=Placement(misaligned=True),
            advice="if the kernel may count on aligned buffers, declare its alignment, such as 16",
        )


def _index_type(problem: Problem, first: Frame) -> Iterator[Rerun]:
    call, op = problem.call, problem.call.op
    for variable, choices in op.dtypes.items():
        other = _OTHER_INDEX.get(call.scope[variable], "")
        if other not in choices or any(op.outputs[name].dtype == variable for name in call.outputs):
            continue
        names = [name for name in call.inputs if op.inputs[name].dtype == variable]
        changed = {name: problem.inputs[name].astype(other) for name in names}
        if not names or not all(np.array_equal(changed[n], problem.inputs[n]) for n in names):
            continue
        spec = call.spec | {name: replace(call.inputs[name], dtype=other) for name in names}
        scope = call.scope | {variable: other}
        binding.add_tensor_facts(scope, spec)
        if INTEGERS.issuperset(choices) and not first.kernel.rules_out(spec, scope):
            label = f"with {' and '.join(names)} as {other}"
            yield Rerun(label, changed_inputs=changed, call=replace(call, spec=spec, scope=scope))


def _fence(problem: Problem, first: Frame) -> Iterator[Rerun]:
    if FRAMEWORKS[first.kernel.framework].has_raw_pointers and first.device.is_host:
        for side, touch in (("after", "end at"), ("before", "start at")):
            yield Rerun(
                f"with buffers that {touch} a protected page",
                call=problem.call,
                placement=Placement(fence=side, alignment=first.kernel.alignment),
                crash_hint="it read or wrote outside a buffer",
            )


def _stream(problem: Problem, first: Frame) -> Iterator[Rerun]:
    stream = FRAMEWORKS[first.kernel.framework].stream
    if stream and first.device.has_streams:
        yield Rerun(
            "with data that arrives late on the call's stream",
            call=problem.call,
            placement=Placement(late=True),
            advice=f"all of the kernel's work must be on {stream}, or wait for it",
        )


# In the order in which they run, by the names that --no-check takes.
RERUNS = {
    FRESH_DATA: _fresh_data,
    "unread": _unread,
    "strided": _strided,
    "misaligned": _misaligned,
    "index-type": _index_type,
    "fence": _fence,
    "stream": _stream,
}


def reruns(problem: Problem, first: Frame, rules: Rules) -> Iterator[tuple[Stage, Rerun]]:
    for name, calls in RERUNS.items():
        if rules.checks(name):
            for rerun in calls(problem, first):
                words = f"on the rerun {rerun.label}"
                yield Stage(name, words, rerun.advice, rerun.crash_hint), rerun
