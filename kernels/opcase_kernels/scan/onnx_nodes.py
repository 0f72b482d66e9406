"""ONNX's CumSum."""

from typing import Any

from opcase_kernels.common import Record


def _cumsum(
    record: Record, inputs: list[Any], outputs: list[Any], attributes: dict[str, Any]
) -> None:
    x, axis = inputs
    flags = {name: bool(attributes.get(name)) for name in ("exclusive", "reverse")}
    record("cumsum", {"x": x}, params={"dim": axis.item(), **flags}, outputs={"y": outputs[0]})


NODES = {"CumSum": _cumsum}
