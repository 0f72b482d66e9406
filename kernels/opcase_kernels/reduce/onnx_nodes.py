"""ONNX's Reduce nodes, ArgMax and ArgMin."""

from functools import partial
from typing import Any

import numpy as np

from opcase_kernels.common import Record, with_absent
from opcase_kernels.reduce.axes import PREFIX


def _reduce(
    kind: str, record: Record, inputs: list[Any], outputs: list[Any], attributes: dict[str, Any]
) -> None:
    x, listed = with_absent(inputs, 2)
    axes = attributes.get("axes", []) if listed is None else listed.tolist()
    if not axes and attributes.get("noop_with_empty_axes"):
        x, axes = x[..., None], [-1]
    if x.dtype == bool:
        kind = {"MAX": "OR", "MIN": "AND"}.get(kind, kind)
    params = {
        "mode": PREFIX + kind,
        "axises": tuple(axis % x.ndim for axis in axes) or (-1,),
        "keep_dims": outputs[0].ndim == x.ndim,
        "nan_prop": "PROPAGATE_NAN",
    }
    record("reduce", {"x": x}, params=params, outputs={"y": outputs[0]})


def _find(
    kind: str, record: Record, inputs: list[Any], outputs: list[Any], attributes: dict[str, Any]
) -> None:
    (x,) = inputs
    params = {
        "mode": PREFIX + kind + ("_LAST_INDEX" if attributes.get("select_last_index") else ""),
        "axis": attributes.get("axis", 0) % x.ndim,
        "keep_dims": outputs[0].ndim == x.ndim,
        "is_indices": PREFIX + "ONLY_INDICES",
        "nan_prop": "PROPAGATE_NAN",
    }
    record("reduce", {"x": x}, params=params, outputs={"indices": outputs[0].astype(np.int32)})


NODES = {
    "ReduceSum": partial(_reduce, "ADD"),
    "ReduceMean": partial(_reduce, "AVG"),
    "ReduceProd": partial(_reduce, "MUL"),
    "ReduceMax": partial(_reduce, "MAX"),
    "ReduceMin": partial(_reduce, "MIN"),
    "ReduceL1": partial(_reduce, "NORM1"),
    "ReduceL2": partial(_reduce, "NORM2"),
    "ReduceSumSquare": partial(_reduce, "SUMSQ"),
    "ArgMax": partial(_find, "MAX"),
    "ArgMin": partial(_find, "MIN"),
}
