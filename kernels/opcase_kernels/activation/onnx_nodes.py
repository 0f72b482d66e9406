"""ONNX's Gelu, Swish and SwiGLU as our ops."""

from typing import Any

import opcase
from opcase_kernels.common import Array, Record


def _gelu(
    record: Record, inputs: list[Array], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    params = {"approximate": attributes.get("approximate", "none")}
    record("gelu", {"x": inputs[0]}, params=params, outputs={"y": outputs[0]})


def _require_plain_sigmoid(attributes: dict[str, Any]) -> None:
    if attributes.get("alpha", 1) != 1:
        raise opcase.NotSupported("silu has no alpha")


def _swish(
    record: Record, inputs: list[Array], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    _require_plain_sigmoid(attributes)
    record("silu", {"x": inputs[0]}, outputs={"y": outputs[0]})


def _swiglu(
    record: Record, inputs: list[Array], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    _require_plain_sigmoid(attributes)
    record("swiglu", {"gate": inputs[0], "up": inputs[1]}, outputs={"y": outputs[0]})


NODES = {"Gelu": _gelu, "Swish": _swish, "SwiGLU": _swiglu}
