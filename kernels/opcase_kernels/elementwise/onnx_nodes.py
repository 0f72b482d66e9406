"""ONNX's nodes as elementwise ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Record


def _unary(op: str) -> Callable[..., None]:
    def translate(record: Record, inputs: list[Array], outputs: list[Array], _: Any) -> None:
        record(op, {"x": inputs[0]}, outputs={"y": outputs[0]})

    return translate


def _div(record: Record, inputs: list[Array], outputs: list[Array], _: Any) -> None:
    x, y = inputs
    if x.dtype.kind in "iu":
        raise opcase.NotSupported("div has no integer division")
    record("div", {"x": x, "y": y}, outputs={"z": outputs[0]})


def _reciprocal(record: Record, inputs: list[Array], outputs: list[Array], _: Any) -> None:
    (y,) = inputs
    record("div", {"x": np.ones((), y.dtype), "y": y}, outputs={"z": outputs[0]})


NODES = {
    "Abs": _unary("abs"),
    "Div": _div,
    "Log": _unary("log"),
    "Reciprocal": _reciprocal,
    "Sqrt": _unary("sqrt"),
}
