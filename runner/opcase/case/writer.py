"""From a planned call back to a case file."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from opcase import schema
from opcase.arrays.dtypes import FROM_SCHEMA, PACKED, PARTS, TO_SCHEMA, Array
from opcase.arrays.packing import packed
from opcase.arrays.spec import TensorSpec, storage_length, view_of
from opcase.case.draft import UNSTATED, Draft
from opcase.case.plan import Plan, make_plan
from opcase.case.values import store_values
from opcase.ops.accuracy import Criterion
from opcase.ops.op import Op
from opcase.ops.reference import Tensors
from opcase.schema import Message

# Saves a tensor's bytes beside the case, and returns the file's name.
SideFile = Callable[[str, bytes], str]

# Larger tensors go to files of their own, where the caller allows that.
MOST_INLINE = 4096
# A short block with no blocks inside it, which reads better on one line.
_FLAT_BLOCK = re.compile(r"^( *\w+) \{\n((?: *\w+: [^\n{]{0,60}\n){1,5}) *\}$", re.MULTILINE)
# The field of a `param` or a `size` for values of each type.
VALUE_FIELDS = {bool: "bools", int: "ints", float: "floats", str: "strings"}


def plan_of_call(op: Op, tensors: Mapping[str, TensorSpec], values: Mapping[str, Any]) -> Plan:
    """A call seen elsewhere. `values` has parameters, and any symbols that shapes do not give."""
    draft = Draft(op, schema.node_class()())
    for name, value in values.items():
        if value is not None:
            value = tuple(value) if isinstance(value, list) else value
            draft.values[name] = op.params[name].convert(value) if name in op.params else value
    for name in op.inputs:
        draft.change(name, present=False)
    for name, tensor in tensors.items():
        layout = None if tensor.layout == "ARRAY" else tensor.layout
        draft.change(name, shape=tensor.shape, strides=tensor.strides, dtype=tensor.dtype)
        draft.change(name, layout=layout, present=True)
    return make_plan(draft)


def node_of(
    plan: Plan,
    inputs: Tensors,
    outputs: Tensors | None = None,
    *,
    side_file: SideFile | None = None,
    every_param: bool = False,
) -> Message:
    """A case that states every tensor. Inputs that have no values here keep their random data."""
    op, node = plan.op, schema.node_class()(op_name=plan.op.name)
    for name in op.inputs:
        if tensor := plan.spec[name]:
            entry = _add(node.input, name, _labelled(plan, name, tensor))
            stated = plan.draft.tensors.get(name, UNSTATED)
            if name in plan.shared_inputs:
                entry.same_as = plan.shared_inputs[name]
            elif name in inputs:
                _store(entry, _as_storage(tensor, inputs[name]), tensor, side_file)
            elif stated.source == "random_data":
                entry.random_data.CopyFrom(stated.entry.random_data)
        elif not (op.inputs[name].optional or op.inputs[name].condition):
            add_null_input(node)
    declared = op.aliases(plan.scope)
    for name, tensor in plan.outputs.items():
        entry = _add(node.output, name, _labelled(plan, name, tensor))
        if name in op.open_outputs:
            entry.ClearField("shape")
            if outputs and name in outputs:
                entry.shape.dims.extend(outputs[name].shape)
        if name in plan.aliases and name not in declared:
            entry.same_as = plan.aliases[name]
        if outputs and name in outputs:
            _store(entry, outputs[name], tensor, side_file)
            node.device = schema.enum("Device").values_by_name["GENERATOR_CPU"].number
    _add_params(node, plan, every_param)
    if plan.draft.seed and any(name not in inputs for name in plan.inputs):
        node.seed = plan.draft.seed
    return node


def files_of_case(
    path: Path,
    plan: Plan,
    inputs: Tensors,
    outputs: Tensors | None = None,
    *,
    stated: Message,
    criteria: Mapping[str, Sequence[Criterion]] | None = None,
    comments: Sequence[str] = (),
) -> dict[Path, bytes]:
    """A case file and those of its large tensors. `stated` has the case's other fields."""
    files: dict[Path, bytes] = {}

    def side_file(tensor: str, content: bytes) -> str:
        # Named by its content, so that it never takes the place of another case's data.
        digest = hashlib.blake2b(content, digest_size=4).hexdigest()
        file = path.with_name(f"{path.stem}_{tensor}_{digest}.bin")
        files[file] = content
        return file.name

    node = node_of(plan, inputs, outputs, side_file=side_file)
    if criteria is not None:
        add_criteria(node, criteria)
    node.MergeFrom(stated)
    content = node.SerializeToString() if path.suffix == ".pb" else text_of(node, comments)
    return files | {path: content}


def restate_verdict(plan: Plan, node: Message) -> None:
    """Writes into another case the refusal that a call is owed, and the way that it is judged."""
    source = plan.draft.node
    is_meant = plan.draft.mutation or schema.enum_name(source, "on_invalid") == "REFUSE"
    if source.HasField("expect_error"):
        node.expect_error.CopyFrom(source.expect_error)
    elif plan.fault and is_meant:
        node.expect_error.status = plan.fault.status
    if source.conformance and node.HasField("expect_error"):
        node.conformance = True
    if source.thorough:
        node.thorough = True


def add_null_input(node: Message) -> None:
    _add(node.input, "NULL", TensorSpec((0,), "float32"))


def _labelled(plan: Plan, name: str, tensor: TensorSpec) -> TensorSpec:
    """Of several layouts, the one that ARRAY stands for is written so, as MLU-OPS may lack it."""
    if name in plan.op.layouts and plan.op.own_layouts.get(name) == tensor.layout:
        return replace(tensor, layout="ARRAY")
    return tensor


def _add(entries: Any, name: str, tensor: TensorSpec) -> Message:
    entry = entries.add(
        id=name, dtype=TO_SCHEMA[tensor.dtype], layout=f"LAYOUT_{tensor.layout.upper()}"
    )
    entry.shape.SetInParent()
    entry.shape.dims.extend(tensor.shape)
    entry.shape.dim_stride.extend(tensor.strides or ())
    return entry


def _as_storage(tensor: TensorSpec, values: Array) -> Array:
    if tensor.strides is None:
        return values
    storage = np.zeros(storage_length(tensor), values.dtype)
    view_of(tensor, storage)[...] = values
    return storage


def _store(entry: Message, values: Array, tensor: TensorSpec, side_file: SideFile | None) -> None:
    if side_file and values.size > MOST_INLINE:
        stored = packed(values.reshape(-1)) if tensor.dtype in PACKED else values
        entry.path = side_file(entry.id, stored.tobytes())
    elif values.size:
        store_values(entry, values, tensor.dtype)


def _add_params(node: Message, plan: Plan, every_param: bool) -> None:
    """`every_param` is for mluop_gtest: all of its message's fields, even at their defaults."""
    op = plan.op
    block: Message = getattr(node, op.message) if op.message else None
    fields = block.DESCRIPTOR.fields_by_name if block is not None else {}
    for name, value in plan.params.items():
        is_usual = value == op.params[name].default and name not in op.defaults
        field = fields.get(name)
        is_upstreams = field is not None and field.number < schema.FIRST_ADDED_NUMBER
        if value is None or (is_usual and not (every_param and is_upstreams)):
            continue
        if field is not None and (every_param or _holds_exactly(field, value)):
            block.MergeFrom(type(block)(**{name: value}))
        else:
            _add_value(node.param, name, value)
    in_shapes = {s for n, t in plan.spec.items() if t for d in op.tensors[n].dims for s in d.names}
    for symbol in op.symbols:
        if symbol not in in_shapes and symbol in plan.draft.values:
            _add_value(node.size, symbol, plan.scope[symbol])


def _holds_exactly(field: Any, value: Any) -> bool:
    return bool(field.cpp_type != field.CPPTYPE_FLOAT or float(np.float32(value)) == value)


def _add_value(entries: Any, name: str, value: Any) -> None:
    items = value if isinstance(value, tuple) else (value,)
    entry = entries.add(name=name)
    if items:
        getattr(entry, VALUE_FIELDS[type(items[0])]).extend(items)


def add_criteria(node: Message, criteria: Mapping[str, Sequence[Criterion]]) -> None:
    """Each output's own thresholds. One that is not in `criteria` is marked as not compared."""
    # A case has one list of criteria, so an output without any takes the loosest thresholds.
    loosest = [max(alike) for alike in zip(*filter(None, criteria.values()), strict=True)]
    node.MergeFrom(type(node)(evaluation_criterion=[criterion.name for criterion in loosest]))
    for entry in node.output:
        for criterion in criteria.get(entry.id) or loosest:
            entry.thresholds.evaluation_threshold.append(criterion.threshold)
            if FROM_SCHEMA[schema.enum_name(entry, "dtype")] in PARTS:
                entry.thresholds.evaluation_threshold_imag.append(criterion.imaginary_threshold)
        if entry.id not in criteria:
            entry.threshold_use = 0


def text_of(node: Message, comments: Sequence[str] = ()) -> bytes:
    def on_one_line(block: re.Match[str]) -> str:
        return f"{block[1]} {{ {' '.join(map(str.strip, block[2].splitlines()))} }}"

    text = text_format.MessageToString(
        node, use_short_repeated_primitives=True, use_index_order=True
    )
    head = "".join(
        f"# {line}".rstrip() + "\n" for comment in comments for line in comment.splitlines()
    )
    return (head + _FLAT_BLOCK.sub(on_one_line, text)).encode(errors="backslashreplace")


def additions_in(message: Message) -> list[str]:
    """The fields and enum values in a Node that MLU-OPS' schema lacks."""
    found = []
    for field, value in message.ListFields():
        items = value if schema.is_repeated(field) else [value]
        if message.DESCRIPTOR.name == "Node":
            is_added = field.number in schema.ADDED_NODE_NUMBERS
        else:
            is_added = field.number >= schema.FIRST_ADDED_NUMBER
        if is_added:
            found.append(field.name)
        elif field.message_type:
            found += [name for item in items for name in additions_in(item)]
        elif field.enum_type and field.enum_type.name != "OpType":
            added = (item for item in items if item >= schema.FIRST_ADDED_NUMBER)
            found += [field.enum_type.values_by_number[item].name for item in added]
    return list(dict.fromkeys(found))
