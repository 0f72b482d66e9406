"""What the reruns have in common that put NaN where it must not matter."""

from opcase.arrays import neutral
from opcase.arrays.dtypes import PACKED, PARTS
from opcase.arrays.resident import placed_arrays, updated
from opcase.judge.measure.oracle import Arrays
from opcase.ops.reference import Tensors
from opcase.trial.reruns.rerun import FRESH, FirstCall


def takes_poison(first: FirstCall, rerun: str) -> bool:
    """What a forward pass ignores can still spoil a gradient, so a backward op takes none."""
    call, op = first.problem.call, first.problem.call.op
    if op.random or op.gradients_of or op.has_many_forms or call.shared_inputs:
        return False
    if not (first.allows(FRESH) and first.has_turn(rerun)):
        return False
    first.needs_spare_memory()
    return first.problem.is_valid and not first.problem.has_nan


def poisonable(first: FirstCall) -> list[str]:
    specs = {name: first.problem.call.inputs[name] for name in first.variations.free_floats()}
    return [n for n, t in specs.items() if t.dtype not in (*PACKED, *PARTS) and not t.strides]


def moved_outputs(first: FirstCall, outputs: Tensors, free: Arrays) -> Tensors | None:
    """With the first call's values where they are free. None if they then equal the first's."""
    given, right = placed_arrays(outputs), placed_arrays(first.outputs)
    patched = {
        name: neutral.chosen(neutral.like(mask, given[name]), right[name], given[name])
        for name, mask in free.items()
    }
    outputs = updated(outputs, patched)
    return outputs if first.problem.differing(first.outputs, outputs) else None
