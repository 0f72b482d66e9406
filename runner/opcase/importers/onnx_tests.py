"""ONNX's single-node tests as case files with stored outputs."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opcase.arrays.dtypes import NAMES, Array, name_of
from opcase.arrays.spec import TensorSpec
from opcase.case.writer import node_of, plan_of_call, text_of
from opcase.errors import CaseError, NotSupported, Refusal, UsageError
from opcase.ops.declare import find_op
from opcase.ops.registry import registry
from opcase.records import as_name
from opcase.schema import Message


def onnx_cases() -> tuple[dict[Path, bytes], dict[str, str]]:
    """The files by relative path, and for each test of our ops that is left out, the reason."""
    try:
        import onnx
        from onnx.backend.test.loader import load_model_tests
    except ModuleNotFoundError:
        raise UsageError(
            "this needs the package onnx, which opcase's `onnx` extra installs"
        ) from None
    translators = registry.translators("onnx_nodes", "NODES")
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    files, left_out = {}, {}
    for test in tests:
        model = test.model or onnx.load(Path(test.model_dir, "model.onnx"))
        nodes = model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in translators:
            try:
                op, content = _translated(onnx, test, model, translators[nodes[0].op_type][0])
                files[Path(op, f"{as_name(test.name.removeprefix('test_'))}.prototxt")] = content
            except (Refusal, CaseError) as reason:
                left_out[test.name] = str(reason)
    return files, left_out


def _translated(onnx: Any, test: Any, model: Any, translate: Any) -> tuple[str, bytes]:
    """The op and the case's text. A family's translator describes the call to `record`."""
    node, made = model.graph.node[0], []
    credit = f"Values from {test.name}, a node test of ONNX {onnx.__version__} (Apache-2.0)."

    def record(
        op: str,
        inputs: Mapping[str, Array | None],
        params: Mapping[str, Any] | None = None,
        layouts: Mapping[str, str] | None = None,
        outputs: Mapping[str, Array | None] | None = None,
    ) -> None:
        case = _case(op, _present(inputs), _present(outputs or {}), params or {}, layouts or {})
        made.append((op, text_of(case, [credit])))

    inputs = _arrays(onnx, test, model.graph.input, "input")
    outputs = _arrays(onnx, test, model.graph.output, "output")
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    translate(
        record,
        [inputs.get(name) for name in node.input],
        [outputs.get(name) for name in node.output],
        {k: v.decode() if isinstance(v, bytes) else v for k, v in attributes.items()},
    )
    return made[0]


def _arrays(onnx: Any, test: Any, declared: Any, side: str) -> dict[str, Array]:
    """A test's inputs or outputs, by their names in its graph."""
    if test.data_sets:
        values = test.data_sets[0][("input", "output").index(side)]
    else:  # older releases ship the tests as files
        stem = Path(test.model_dir, "test_data_set_0", side)
        values = [onnx.load_tensor(f"{stem}_{index}.pb") for index in range(len(declared))]
    arrays = {}
    for entry, value in zip(declared, values, strict=False):
        is_message = isinstance(value, onnx.TensorProto)
        arrays[entry.name] = onnx.numpy_helper.to_array(value) if is_message else np.asarray(value)
    return arrays


def _present(tensors: Mapping[str, Array | None]) -> dict[str, Array]:
    return {name: np.asarray(values) for name, values in tensors.items() if values is not None}


def _case(
    op: str,
    inputs: dict[str, Array],
    outputs: dict[str, Array],
    params: Mapping[str, Any],
    layouts: Mapping[str, str],
) -> Message:
    specs = {}
    for name, array in (outputs | inputs).items():
        if name_of(array.dtype) not in NAMES:
            raise NotSupported(f"{name} has dtype {array.dtype}, which cases lack")
        specs[name] = TensorSpec(array.shape, name_of(array.dtype), layouts.get(name, "ARRAY"))
    plan = plan_of_call(find_op(op), specs, params)
    if plan.fault:
        raise plan.fault
    return node_of(plan, inputs, outputs)
