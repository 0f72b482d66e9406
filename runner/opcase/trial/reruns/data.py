"""Reruns with other values in the inputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opcase.arrays.dtypes import DTYPES, INTEGERS, Array, narrowed, widened
from opcase.arrays.rng import Rng
from opcase.errors import DeclarationError
from opcase.judge.problem import Problem
from opcase.ops import binding
from opcase.ops.reference import Tensors, hook_array, hook_tensors
from opcase.trial.reruns.rerun import FirstCall, Rerun, Reruns

_OTHER_INDEX = {"int32": "int64", "int64": "int32"}


def _fresh_data(first: FirstCall) -> Iterator[Rerun]:
    if not first.problem.inputs:
        return
    first.needs_spare_memory()
    other = first.variations.other_data()
    if other and other.may_stand_in_for(first.problem):
        yield Rerun(
            "with other data at the same addresses",
            problem=other,
            advice=first.kernel.how_to_decline("fresh-data") if first.kernel.is_undeclared else "",
            is_fair=first.variations.are_other_values_owed,
        )


def _whole_range(first: FirstCall) -> Iterator[Rerun]:
    """A wider integer is often an index or a count, so only --thorough tries those."""
    if any(DTYPES[tensor.dtype].bits <= 8 for tensor in first.problem.call.inputs.values()):
        first.needs_spare_memory()
    for problem, words in first.variations.whole_ranges(with_wide=first.rules.thorough):
        advice = "if such values are not valid, give the op a `data` function for that input"
        yield Rerun(f"with {words}", problem=problem, advice=advice)


def _unread(first: FirstCall) -> Iterator[Rerun]:
    problem, masks = first.problem, _unread_masks(first.problem)
    if not masks:
        return
    place = f"in the unread part of {' and '.join(masks)}"
    # NaN shows the most, but a maximum or a comparison may hide it.
    if not first.kernel.nan_safe or first.has_turn("unread"):
        junk = {n: Rng("unread", n).uniform(-20, 20, mask.shape) for n, mask in masks.items()}
        yield _with_junk(f"with other values {place}", problem, masks, junk)
    if first.kernel.nan_safe:
        nans = dict.fromkeys(masks, np.array(np.nan))
        advice = (
            "memory from torch.empty may hold NaN; if the kernel may count on finite values there, "
            + first.framework.fearing_nan
        )
        yield replace(_with_junk(f"with NaN {place}", problem, masks, nans), advice=advice)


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
    return Rerun(label, changed_inputs=changed, is_fair=check)


def _check_reference_ignores(problem: Problem, changed: Tensors) -> bool:
    """Raises DeclarationError if it does not."""
    other = problem.with_inputs({**problem.inputs, **changed})
    if not other.is_valid:  # a reference may reject NaN wherever it is
        return True
    again = other.oracle.expected
    for name in problem.compared:
        first, second = widened(problem.oracle.expected[name]), widened(again[name])
        if (np.isfinite(second) & ~np.isclose(first, second, rtol=1e-6, atol=1e-9)).any():
            raise DeclarationError(
                f"`unread` marks elements of {' or '.join(changed)} on which {name} depends"
            )
    return True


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
