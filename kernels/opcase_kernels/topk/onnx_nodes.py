"""ONNX's TopK."""

from typing import Any

from opcase_kernels.common import Record


def _topk(
    record: Record, inputs: list[Any], outputs: list[Any], attributes: dict[str, Any]
) -> None:
    x, k = inputs
    flags = {name: bool(attributes.get(name, 1)) for name in ("largest", "sorted")}
    params = {"k": k.item(), "dim": attributes.get("axis", -1), **flags}
    record("topk", {"x": x}, params=params, outputs={"values": outputs[0], "indices": outputs[1]})


NODES = {"TopK": _topk}
