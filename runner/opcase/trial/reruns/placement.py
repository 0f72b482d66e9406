"""Reruns with the same values in buffers that lie otherwise."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from opcase.arrays.dtypes import DTYPES, PACKED
from opcase.arrays.spec import (
    Shape,
    TensorSpec,
    block_of,
    dense_strides,
    gapped_strides,
    is_sparse,
    styled_strides,
)
from opcase.call.buffer import Placement
from opcase.native.sanitizers import in_worker
from opcase.ops.call import Call
from opcase.trial.reruns.rerun import CannotRun, FirstCall, Rerun, Reruns

# What allocators give, and the widest vector needs.
_USUAL_ALIGNMENT = 64
# A call with more buffers than this has several misaligned at a time.
_MOST_GROUPS = 8


def _strided(first: FirstCall) -> Iterator[Rerun]:
    if not (first.kernel.strides and first.framework.sees_memory):
        return
    first.needs_spare_memory()
    call = first.problem.call
    dense = {
        name: tensor
        for name, tensor in call.buffers.items()
        if tensor.size and tensor.shape and not tensor.strides and not block_of(tensor)
        if name not in first.kernel.weights
    }
    advice = f"if the kernel takes dense tensors only, {first.framework.dense_only}"
    if call.op.gradients_of and first.kernel.is_derived:
        incoming = " or ".join(call.op.gradients_of[1].incoming.values())
        advice += f"; but autograd gives a strided {incoming} for dense inputs too, as after .sum()"
    spaced = {
        name: styled_strides(tensor.shape, "padded", tensor.dtype)
        for name, tensor in dense.items()
        if len(tensor.shape) > 1 or tensor.dtype not in PACKED
    }
    if spaced:
        yield Rerun("with strided buffers", call=_with_strides(call, spaced), advice=advice)

    # Many kernels copy a tensor unless its last axis is dense, which hides their row strides.
    matrices = [name for name, tensor in dense.items() if tensor.size > tensor.shape[-1]]
    orders = dict.fromkeys([tuple(matrices), tuple(reversed(matrices))] if matrices else [])
    for order in first.affordable("strided", list(orders)):
        gapped = {
            name: gapped_strides(dense[name].shape, rank + 1, _gap_unit(first, dense[name]))
            for rank, name in enumerate(order)
        }
        listed = ", ".join(f"{name} {list(gapped[name])}" for name in matrices)
        label = f"with gaps between rows, and the strides {listed}"
        yield Rerun(label, call=_with_strides(call, gapped), advice=advice)

    inputs = {n: t for n, t in dense.items() if n in call.inputs and t.dtype not in PACKED}
    layouts = (
        _permuted_layouts(inputs, partial(_gap_unit, first)) if first.allows("transposed") else []
    )
    for turned in first.affordable("transposed", layouts):
        declining = first.kernel.how_to_decline("transposed") if first.kernel.is_undeclared else ""
        listed = ", ".join(f"{name} {list(strides)}" for name, strides in turned.items())
        label = f"with transposed inputs, of the strides {listed}"
        yield Rerun(label, call=_with_strides(call, turned), advice=declining or advice)


def _permuted_layouts(
    inputs: Mapping[str, TensorSpec], gap_unit: Callable[[TensorSpec], int]
) -> list[dict[str, Shape]]:
    axes = {n: [at for at, dim in enumerate(t.shape) if dim > 1] for n, t in inputs.items()}
    # Channels last for four axes or more, and else the last two swapped.
    turns = {
        n: (own[1 if len(own) > 3 else -2], own[-1]) for n, own in axes.items() if len(own) > 1
    }
    turned = {name: _moved(inputs[name], *turn) for name, turn in turns.items()}
    # As heads and tokens are after a projection. Rows stay dense.
    outer = {n: _moved(inputs[n], own[-3], own[-2]) for n, own in axes.items() if len(own) > 2}
    # A kernel may take the first input's layout for that of all.
    alone = dict(itertools.islice(turned.items(), 1)) if len(turned) > 1 else {}
    # As some channels of an image are. A kernel may know such a layout by its order alone.
    images = [name for name in turns if len(axes[name]) > 3]
    sliced = {n: _moved(inputs[n], *turns[n], gap=gap_unit(inputs[n])) for n in images}
    return [layout for layout in (turned, outer, alone, sliced) if layout]


def _moved(tensor: TensorSpec, axis: int, after: int, gap: int = 0) -> Shape:
    """Its strides if that axis came after the other in memory, and had a gap at its end."""
    order = [at for at in range(len(tensor.shape)) if at != axis]
    order.insert(order.index(after) + 1, axis)
    strides = dense_strides(tuple(tensor.shape[at] + gap * (at == axis) for at in order))
    return tuple(strides[order.index(at)] for at in range(len(order)))


def _gap_unit(first: FirstCall, tensor: TensorSpec) -> int:
    """Rows that were as aligned as the kernel declares stay so."""
    bits = DTYPES[tensor.dtype].bits
    return math.lcm(8 * max(first.kernel.alignment, first.frame.device.alignment, 1), bits) // bits


def _with_strides(call: Call, strides: Mapping[str, Shape | None]) -> Call:
    spec = dict(call.spec)
    for name, tensor in call.spec.items():
        if tensor and call.buffer_of(name) in strides:
            spec[name] = replace(tensor, strides=strides[call.buffer_of(name)])
    return replace(call, spec=spec)


def _misaligned(first: FirstCall) -> Iterator[Rerun]:
    if first.kernel.alignment or not first.framework.sees_memory:
        return
    if alignment := first.frame.device.alignment:
        raise CannotRun(f"the device needs tensors aligned to {alignment} bytes")
    first.needs_spare_memory()
    call = first.problem.call
    names = [name for name in first.frame.buffer_names if name not in first.kernel.weights]
    choices = {"with misaligned buffers": names} if names else {}
    if len(names) > 1:
        # A kernel may look at one pointer, and take the others to be as aligned.
        groups = [names[at::_MOST_GROUPS] for at in range(min(len(names), _MOST_GROUPS))]
        for group in first.affordable("misaligned", groups):
            choices[f"with only {', '.join(group)} misaligned"] = group
    for label, misaligned in choices.items():
        yield Rerun(
            label,
            call=call,
            placement=Placement(misaligned=frozenset(misaligned)),
            advice="if the kernel may count on aligned buffers, declare its alignment, such as 16",
        )


def _fence(first: FirstCall) -> Iterator[Rerun]:
    """Any array may hand its pointer to compiled code, or to Triton's interpreter."""
    call = first.problem.call
    if not (first.framework.sees_memory and first.rules.checks("memory")):
        return
    device = first.frame.device
    if not (device.is_host or device.offers("allocate_fenced")):
        raise CannotRun("the device has no protected pages, so stray reads may go unseen")
    if not (device.is_host or in_worker()):
        raise CannotRun("a read of a protected page would end this process's use of the device")
    if any(map(is_sparse, call.buffers.values())):
        return
    if mmap.PAGESIZE % (first.kernel.alignment or 1):
        raise CannotRun("a protected page is not aligned as the kernel declares")
    first.needs_spare_memory()
    alignment = (
        device.alignment if first.allows("misaligned") else max(_USUAL_ALIGNMENT, device.alignment)
    )
    sides: Sequence[tuple[str, str]] = (("after", "end at"), ("before", "start at"))
    if not (first.framework.has_raw_pointers or first.rules.turn is None):
        is_only_placement = first.kernel.alignment and not first.kernel.strides
        sides = first.affordable("fence", sides) or (sides[:1] if is_only_placement else ())
    for side, touch in sides:
        yield Rerun(
            f"with buffers that {touch} a protected page",
            call=call,
            placement=Placement(fence=side, alignment=alignment),
            crash_hint="it read or wrote outside a buffer",
        )


def _stream(first: FirstCall) -> Iterator[Rerun]:
    stream = first.framework.stream
    if not stream or first.frame.device.is_host:
        return
    if not first.frame.device.can_delay:
        raise CannotRun("the device has no stream on which data can be delayed")
    yield Rerun(
        "with data that arrives late on the call's stream",
        call=first.problem.call,
        placement=Placement(late=True),
        advice=f"all of the kernel's work must be on {stream}, or wait for it",
    )


def _scratch(first: FirstCall) -> Iterator[Rerun]:
    if first.frame.device.offers("queue_scratch_poison") and first.framework.sees_memory:
        yield Rerun(
            "with NaN in the device's shared memory",
            call=first.problem.call,
            placement=Placement(dirty_scratch=True),
            advice="shared memory holds whatever the last kernel left there, so write it first",
        )


RERUNS: Reruns = {
    "strided": _strided,
    "misaligned": _misaligned,
    "fence": _fence,
    "stream": _stream,
    "scratch": _scratch,
}
