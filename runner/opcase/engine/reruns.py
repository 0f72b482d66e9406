"""Other ways to make the same call, each of which a right kernel survives."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opcase.call.buffer import Placement
from opcase.call.frame import Call
from opcase.case.rng import Rng
from opcase.engine.subject import Subject
from opcase.errors import DeclarationError
from opcase.ops import binding
from opcase.ops.dtypes import INTEGERS, Array, narrowed, widened
from opcase.ops.reference import hook_array, hook_tensors
from opcase.ops.spec import Spec, block_of, styled_strides

_OTHER_INDEX = {"int32": "int64", "int64": "int32"}


class Rerun(NamedTuple):
    # Completes "on the rerun ...".
    label: str
    # Whose expected outputs apply.
    subject: Subject
    inputs: dict[str, Array]
    # None to use the buffers of the first call.
    call: Call | None = None
    placement: Placement = Placement()
    # What to do about a failure, where it may be no bug.
    advice: str = ""


def reruns(subject: Subject, call: Call) -> Iterator[Rerun]:
    """Every rerun but the plain repeat."""
    checks, kernel, inputs = subject.options.checks, call.kernel, subject.inputs
    if checks("fresh-data") and inputs and (other := _other_subject(subject)):
        yield Rerun("with other data at the same addresses", other, other.inputs)
    if (
        checks("unread")
        and not call.twins
        and (changed := _unread_changed(subject, kernel.nan_safe))
    ):
        label = f"with other values in the unread part of {' and '.join(changed)}"
        yield Rerun(label, subject, inputs | changed)
    if checks("strided") and kernel.strides and kernel.framework != "jax":
        advice = "if the kernel takes dense tensors only, " + (
            "leave OPCASE_STRIDES out" if kernel.framework == "c" else "declare strides=False"
        )
        strided = replace(call, spec=_strided(call.spec))
        yield Rerun("with strided buffers", subject, inputs, strided, advice=advice)
    if checks("misaligned") and not kernel.alignment and kernel.framework != "jax":
        advice = "if the kernel may count on aligned buffers, declare its alignment, such as 16"
        placement = Placement(misaligned=True)
        yield Rerun("with misaligned buffers", subject, inputs, call, placement, advice)
    if checks("index-type"):
        yield from _other_index_types(subject, call)
    if checks("fence") and kernel.framework == "c" and call.device == "cpu":
        for side, label in (("after", "end at"), ("before", "start at")):
            placement = Placement(fence=side, alignment=kernel.alignment)
            yield Rerun(
                f"with buffers that {label} a protected page", subject, inputs, call, placement
            )
    if checks("stream") and call.device.startswith("cuda"):
        label = "with data that arrives late on the call's stream"
        stream = "call->stream" if kernel.framework == "c" else "PyTorch's current stream"
        advice = f"all of the kernel's work must be on {stream}, or wait for it"
        yield Rerun(label, subject, inputs, call, Placement(late=True), advice)


def check_premise(rerun: Rerun) -> None:
    """Raises if the reference itself reads what the op declares unread."""
    subject = rerun.subject
    if rerun.call or rerun.inputs is subject.inputs:
        return
    again = Subject(subject.plan, Path(), subject.options, rerun.inputs).oracle.expected
    for name in subject.compared:
        first, second = widened(subject.oracle.expected[name]), widened(again[name])
        if (np.isfinite(second) & ~np.isclose(first, second, rtol=1e-6, atol=1e-9)).any():
            changed = [n for n, x in rerun.inputs.items() if x is not subject.inputs[n]]
            raise DeclarationError(
                f"`unread` marks elements of {' or '.join(changed)} on which {name} depends"
            )


def _other_subject(subject: Subject) -> Subject | None:
    """None if the other values seem to be outside the op's domain."""
    try:
        other = subject.with_other_data
        expected = other.expected()
    except Exception:
        return None
    return None if _has_nan(expected) and not _has_nan(subject.expected()) else other


def _has_nan(outputs: dict[str, Array]) -> bool:
    return any(x.dtype.kind in "fc" and np.isnan(x).any() for x in outputs.values())


def _strided(spec: Spec) -> Spec:
    return {
        name: tensor
        if tensor is None or tensor.strides or block_of(tensor) or not tensor.size
        else replace(tensor, strides=styled_strides(tensor.shape, "padded"))
        for name, tensor in spec.items()
    }


def _unread_changed(subject: Subject, use_nan: bool) -> dict[str, Array]:
    plan, changed = subject.plan, {}
    for name, hook in plan.op.unread.items():
        tensor = plan.spec[name]
        if tensor is None or tensor.dtype in INTEGERS or tensor.strides or not tensor.size:
            continue
        scope = plan.scope | hook_tensors(plan.op, plan.spec, subject.inputs, hook.names)
        marked = np.asarray(hook(scope | {"spec": plan.spec}), bool)
        mask = hook_array(plan.op, plan.spec, name, marked, "unread")
        if mask.any():
            junk = (
                np.array(np.nan) if use_nan else Rng("unread", name).uniform(-20, 20, tensor.shape)
            )
            changed[name] = np.where(mask, narrowed(junk, tensor.dtype), subject.inputs[name])
    return changed


def _other_index_types(subject: Subject, call: Call) -> Iterator[Rerun]:
    plan, op = subject.plan, subject.plan.op
    for variable, choices in op.dtypes.items():
        other = _OTHER_INDEX.get(plan.scope[variable], "")
        if other not in choices or any(op.outputs[name].dtype == variable for name in plan.outputs):
            continue
        names = [name for name in plan.inputs if op.inputs[name].dtype == variable]
        changed = {name: subject.inputs[name].astype(other) for name in names}
        if not names or not all(np.array_equal(changed[n], subject.inputs[n]) for n in names):
            continue
        spec = plan.spec | {name: replace(plan.inputs[name], dtype=other) for name in names}
        scope = plan.scope | {variable: other}
        binding.add_tensor_facts(scope, spec)
        if INTEGERS.issuperset(choices) and not call.kernel.rules_out(spec, scope):
            label = f"with {' and '.join(names)} as {other}"
            yield Rerun(label, subject, subject.inputs | changed, replace(call, spec=spec))
