"""Reruns with other values in the inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opcase.engine.problem import Problem
from opcase.engine.ranges import over_whole_ranges
from opcase.engine.reruns.rerun import FirstCall, Rerun, Reruns
from opcase.errors import DeclarationError
from opcase.findings import Stage
from opcase.ops import binding
from opcase.ops.dtypes import INTEGERS, Array, narrowed, same_bits, widened
from opcase.ops.reference import Tensors, hook_array, hook_tensors
from opcase.ops.rng import Rng

_OTHER_INDEX = {"int32": "int64", "int64": "int32"}


def _fresh_data(first: FirstCall) -> Iterator[Rerun]:
    problem = first.problem
    try:
        other = problem.with_other_data
        if other is None or not problem.inputs:
            return
        has_new_nan = _has_nan(other.expected()) and not _has_nan(problem.expected())
    except Exception:  # the other values are outside the op's domain
        return
    if has_new_nan:
        return
    rerun = Rerun("with other data at the same addresses", problem=other)
    if first.rules.is_lone_call:
        rerun = replace(rerun, is_excused=partial(_merely_lacks, first, other))
    yield rerun


def _merely_lacks(first: FirstCall, other: Problem, outputs: Tensors) -> bool:
    """Whether the kernel is wrong on the other data anywhere, and not from what it remembers."""
    if all(same_bits(outputs[name], first.outputs[name]) for name in other.compared):
        return False
    stage = Stage("fresh-data", "on a call with other data", is_judged=False)
    elsewhere = first.caller.try_call(stage, first.caller.frame(other.call), other)
    return elsewhere is None or not first.caller.is_right(other, elsewhere)


def _has_nan(outputs: Tensors) -> bool:
    return any(x.dtype.kind in "fc" and np.isnan(x).any() for x in outputs.values())


def _whole_range(first: FirstCall) -> Iterator[Rerun]:
    """A wider integer is often an index or a count, so only --thorough tries those."""
    for problem, words in over_whole_ranges(first.problem, with_wide=first.rules.thorough):
        advice = "if such values are not valid, give the op a `data` function for that input"
        yield Rerun(f"with {words}", problem=problem, advice=advice)


def _unread(first: FirstCall) -> Iterator[Rerun]:
    problem, masks = first.problem, _unread_masks(first.problem)
    if not masks:
        return
    place = f"in the unread part of {' and '.join(masks)}"
    if not first.kernel.nan_safe:
        junk = {n: Rng("unread", n).uniform(-20, 20, mask.shape) for n, mask in masks.items()}
        yield _with_junk(f"with other values {place}", problem, masks, junk)
    nans = dict.fromkeys(masks, np.array(np.nan))
    rerun = _with_junk(f"with NaN {place}", problem, masks, nans)
    if first.kernel.nan_safe:
        yield rerun
    elif first.has_turn("unread"):
        advice = "memory from torch.empty may hold NaN; once that does no harm, declare nan_safe"
        yield replace(rerun, only_warns=True, advice=advice)


def _unread_masks(problem: Problem) -> dict[str, Array]:
    call, masks = problem.call, dict[str, Array]()
    if call.shared_inputs:
        return masks
    for name, hook in call.op.unread.items():
        tensor = call.spec[name]
        if tensor is None or tensor.dtype in INTEGERS or tensor.strides or not tensor.size:
            continue
        scope = call.scope | hook_tensors(call.op, call.spec, problem.inputs, hook.names)
        marked = np.asarray(hook(scope | {"spec": call.spec}), bool)
        mask = hook_array(call.op, call.spec, name, marked, "unread")
        if mask.any():
            masks[name] = mask
    return masks


def _with_junk(label: str, problem: Problem, masks: Tensors, junk: Tensors) -> Rerun:
    changed = {}
    for name, mask in masks.items():
        values = narrowed(junk[name], problem.call.inputs[name].dtype)
        changed[name] = np.where(mask, values, problem.inputs[name])
    check = partial(_check_reference_ignores, problem, changed)
    return Rerun(label, changed_inputs=changed, check_premise=check)


def _check_reference_ignores(problem: Problem, changed: Tensors) -> None:
    try:
        again = problem.with_inputs({**problem.inputs, **changed}).oracle.expected
    except Exception:  # a reference may reject NaN wherever it is
        return
    for name in problem.compared:
        first, second = widened(problem.oracle.expected[name]), widened(again[name])
        if (np.isfinite(second) & ~np.isclose(first, second, rtol=1e-6, atol=1e-9)).any():
            raise DeclarationError(
                f"`unread` marks elements of {' or '.join(changed)} on which {name} depends"
            )


def _index_type(first: FirstCall) -> Iterator[Rerun]:
    problem, call, op = first.problem, first.problem.call, first.problem.call.op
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


RERUNS: Reruns = {
    "fresh-data": _fresh_data,
    "whole-range": _whole_range,
    "unread": _unread,
    "index-type": _index_type,
}
