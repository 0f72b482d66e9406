"""Calling an op's reference and hooks, which see tensors in the signature's axis order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opcase.errors import DeclarationError
from opcase.findings import runs_op_code
from opcase.ops.dtypes import Array, widened
from opcase.ops.op import Op
from opcase.ops.spec import Spec, logical_axes, stated_axes

# The tensors of a call that are present, by name, with their dims as the case lists them.
Tensors = Mapping[str, Array]


def to_signature_order(op: Op, spec: Spec, name: str, array: Array) -> Array:
    tensor = spec[name]
    if tensor is None or name not in op.layouts:
        return array
    return array.transpose(logical_axes(tensor.layout, array.ndim))


def to_stated_order(op: Op, spec: Spec, name: str, array: Array) -> Array:
    tensor = spec[name]
    if tensor is None or name not in op.layouts:
        return array
    return array.transpose(stated_axes(tensor.layout, array.ndim))


def hook_tensors(op: Op, spec: Spec, tensors: Tensors, names: Any) -> dict[str, Array | None]:
    """Private float64 copies of the named tensors, for a hook; None for absent ones."""
    copies: dict[str, Array | None] = {name: None for name in names if name in op.tensors}
    for name in copies.keys() & tensors.keys():
        copies[name] = to_signature_order(op, spec, name, widened(tensors[name]))
    return copies


def hook_array(op: Op, spec: Spec, name: str, values: Any, what: str) -> Array:
    """What a hook gave for a tensor, broadcast to its shape and in its stated order."""
    tensor = spec[name]
    assert tensor is not None
    shape = tensor.logical_shape if name in op.layouts else tensor.shape
    try:
        return to_stated_order(op, spec, name, np.broadcast_to(values, shape))
    except ValueError:
        raise DeclarationError(
            f"`{what}` gives shape {list(np.shape(values))} for {name}, "
            f"which does not broadcast to {list(shape)}"
        ) from None


def name_outputs(op: Op, spec: Spec, returned: Any) -> dict[str, Any]:
    """What a function returned, by output. Absent outputs may be None or left out."""
    values = returned if isinstance(returned, tuple | list) else (returned,)
    present = [name for name in op.outputs if spec[name]]
    for names in (list(op.outputs), present):
        if len(names) == len(values):
            return {n: value for n, value in zip(names, values, strict=True) if n in present}
    raise ValueError(
        f"returned {len(values)} values, but {op.name} has {len(present)}: {', '.join(present)}"
    )


@runs_op_code
def run_reference(
    op: Op, spec: Spec, params: Mapping[str, Any], inputs: Tensors
) -> dict[str, Array]:
    """The reference's outputs. It may overwrite `inputs`, so pass copies."""
    arguments = [
        to_signature_order(op, spec, name, inputs[name]) if name in inputs else None
        for name in op.inputs
    ]
    keywords = {name: spec if name == "spec" else params[name] for name in op.keywords}
    with np.errstate(all="ignore"):
        returned = op.reference(*arguments, **keywords)
    try:
        named = name_outputs(op, spec, returned)
    except ValueError as error:
        raise DeclarationError(f"the reference {error}") from None
    outputs = {}
    for name, value in named.items():
        output, tensor = to_stated_order(op, spec, name, np.asarray(value)), spec[name]
        if tensor and (output.shape != tensor.shape or value is None):
            found = "None" if value is None else f"shape {list(output.shape)}"
            raise DeclarationError(
                f"the reference gives {found} for {name}, whose shape is {list(tensor.shape)}"
            )
        if output.dtype.kind in "OSU":
            raise DeclarationError(f"the reference gives {output.dtype} for {name}, not numbers")
        outputs[name] = output
    return outputs
