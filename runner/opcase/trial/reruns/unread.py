"""Reruns with NaN, and with other values, where the reference does not read."""

import math
from collections.abc import Iterator

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.neutral import as_floats, like, namespace
from opcase.arrays.resident import placed_arrays, updated
from opcase.arrays.rng import Rng
from opcase.errors import DeclarationError
from opcase.findings import Stage
from opcase.judge.measure.oracle import Arrays
from opcase.judge.measure.reads import unread_elements
from opcase.judge.problem import Problem
from opcase.ops.call import Call
from opcase.ops.reference import hook_array, hook_tensors
from opcase.trial.reruns.poison import moved_outputs, poisonable, takes_poison
from opcase.trial.reruns.rerun import FirstCall, Rerun, Reruns

_JUNK = Rng("unread").uniform(-20, 20, 4093)
# The types of indices, lengths and masks.
_SELECTORS = ("int32", "int64", "bool")
_ON_IGNORED = Stage("unread", "on the rerun with other values in an input that is not read")


def _unread(first: FirstCall) -> Iterator[Rerun]:
    problem = first.problem
    if problem.call.op.unread:
        _check_declared(first, _declared_masks(problem))
    else:
        check_found_parts(first)
    yield from ()


def check_found_parts(first: FirstCall, within: str = "") -> None:
    """Raises Failure. `within` has the words for a variant, if the call is one."""
    masks = _found_masks(first)
    for name in [name for name, mask in masks.items() if mask.all()]:
        _check_ignored(first, {name: masks.pop(name)}, within)
    # The reference may read some of them after all, and then each input is tried alone.
    for some in (masks, *({n: x} for n, x in masks.items() if len(masks) > 1)) if masks else ():
        unset = {n: x for n, x in some.items() if not _is_padded_batch(first.problem.call, n)}
        if first.kernel.nan_safe and unset:
            _is_settled(first, unset, is_nan=True, within=within)
        if _is_settled(first, some, is_nan=False, within=within) and some is masks:
            break


def _check_ignored(first: FirstCall, whole: Arrays, within: str) -> None:
    """A kernel may count on an input that the reference ignores, as on a saved log-sum-exp.

    One that gives the same on other values there only multiplies them by 0, as `beta` may.
    """
    problem = first.problem
    if first.kernel.nan_safe and whole.keys().isdisjoint(problem.call.aliases.values()):
        with first.caller.at(_ON_IGNORED):
            inputs = updated(problem.inputs, _with_junk(problem, whole, is_nan=False))
            outputs = first.caller.offer(first.frame, problem, inputs)
        if outputs and not problem.differing(first.outputs, outputs):
            _is_settled(first, whole, is_nan=True, within=within)


def _is_padded_batch(call: Call, name: str) -> bool:
    """Whether the op draws lengths or a mask for this input's rows.

    A caller usually fills such padding, unlike the free slots of a pool. So it gets NaN only if the
    op marks it as `unread`.
    """
    drawn = [tensor for other, tensor in call.inputs.items() if other in call.op.data]
    return any(t.dtype in _SELECTORS and t.shape[:1] == call.inputs[name].shape[:1] for t in drawn)


def _check_declared(first: FirstCall, masks: Arrays) -> None:
    # NaN shows the most, but a maximum or a comparison may hide it.
    kinds = [False] * (not first.kernel.nan_safe or first.has_turn("unread"))
    for is_nan in kinds + [True] * first.kernel.nan_safe if masks else ():
        if not _is_settled(first, masks, is_nan=is_nan, is_declared=True):
            names = " or ".join(masks)
            raise DeclarationError(f"`unread` marks elements of {names} on which a result depends")


def _declared_masks(problem: Problem) -> Arrays:
    call, masks = problem.call, Arrays()
    for name, hook in call.op.unread.items() if not call.shared_inputs else ():
        tensor = call.spec[name]
        if tensor is None or tensor.dtype in INTEGERS or tensor.strides or not tensor.size:
            continue
        scope = call.scope | hook_tensors(call.op, call.spec, problem.inputs, hook.names)
        marked = np.asarray(hook(scope | {"spec": call.spec}), bool)
        mask = hook_array(call.op, call.spec, name, marked, "unread")
        if mask.any():
            masks[name] = mask
    return masks


def _found_masks(first: FirstCall) -> Arrays:
    """By default only where indices, lengths, a mask or a factor of 0 say what is read."""
    problem, call = first.problem, first.problem.call
    has_integers = any(t.dtype in _SELECTORS for t in call.inputs.values())
    settings = call.params.values() if first.kernel.is_undeclared else ()
    has_counts = any(type(x) is int or (type(x) is float and not x) for x in settings)
    is_tried = has_integers or has_counts or (first.rules.thorough and first.kernel.is_undeclared)
    if not (is_tried and takes_poison(first, "unread")):
        return {}
    floats = [name for name in problem.compared if call.outputs[name].dtype not in INTEGERS]
    # A cache that is updated in place holds on to what nothing reads.
    results = [name for name in floats if name not in call.aliases] or floats
    names = poisonable(first)
    return (
        unread_elements(problem.oracle, tuple(names), tuple(results)) if names and results else {}
    )


def _is_settled(
    first: FirstCall, masks: Arrays, *, is_nan: bool, is_declared: bool = False, within: str = ""
) -> bool:
    """Raises Failure if the kernel reads those elements. False if the reference does so too."""
    problem, caller = first.problem, first.caller
    changed = _with_junk(problem, masks, is_nan)
    words = f"{'NaN' if is_nan else 'other values'} in the unread part of {' and '.join(masks)}"
    words = f"{within}, and {words}" if within else words
    advice = first.kernel.how_to_decline("unread") if first.kernel.is_undeclared else ""
    if is_nan and not advice:
        advice = (
            "memory from torch.empty may hold NaN; if the kernel may count on finite values there, "
            + first.framework.fearing_nan
        )
    with caller.at(Stage("unread", f"on the rerun with {words}", advice)):
        inputs = updated(problem.inputs, changed)
        outputs = caller.offer(first.frame, problem, inputs, may_raise=not is_declared)
        if moved := outputs and moved_outputs(first, outputs, _passed_on(problem, masks)):
            # A comparison swallows NaN although it reads it, so finite values must do no harm too.
            tried = [changed, *[_with_junk(problem, masks, False)] * (is_nan and not is_declared)]
            if not all(_ignores(problem, masks, each, is_declared) for each in tried):
                return False
            caller.judge(first.frame, problem, moved)
    return True


def _with_junk(problem: Problem, masks: Arrays, is_nan: bool) -> Arrays:
    changed = {}
    for name, mask in masks.items():
        values, dtype = placed_arrays(problem.inputs)[name], problem.call.inputs[name].dtype
        pattern = np.full_like(_JUNK, math.nan) if is_nan else _JUNK.copy()
        junk = neutral.repeated(neutral.narrowed(like(pattern, values), dtype), values.shape)
        changed[name] = neutral.chosen(like(mask, values), junk, values)
    return changed


def _passed_on(problem: Problem, masks: Arrays) -> Arrays:
    """For each output in place, where it may still hold what was put in its input."""
    return {n: masks[given] for n, given in problem.call.aliases.items() if given in masks}


def _ignores(problem: Problem, masks: Arrays, changed: Arrays, is_declared: bool = False) -> bool:
    """Whether the reference gives the same. One that declares them may reject NaN anywhere."""
    other = problem.with_inputs(updated(problem.inputs, changed)).as_variant_of(problem)
    if not other.is_valid:
        return is_declared
    free = _passed_on(problem, masks)
    for name in problem.compared:
        before, after = (as_floats(each.oracle.exact[name]) for each in (problem, other))
        xp = namespace(before)
        if is_declared:
            after = xp.where(xp.isfinite(after), after, before)
        if name in free:
            after = xp.where(like(free[name], before), before, after)
        if not neutral.agree_in_float64(before, after):
            return False
    return True


RERUNS: Reruns = {"unread": _unread}
