"""ONNX's QuantizeLinear and DequantizeLinear, with their tensors as matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Record, with_absent


def _along(tensor: Any, axis: int) -> Any:
    """With that axis as the columns."""
    if tensor is None:
        return None
    return np.moveaxis(tensor, axis, -1).reshape(-1, tensor.shape[axis]).copy()


def _by_scale(tensor: Array, axis: int, scales: int) -> Array:
    """A row for each scale. An odd row gets its last element twice, so that it packs."""
    rows = (np.moveaxis(tensor, axis, 0) if scales > 1 else tensor).reshape(scales, -1)
    return np.concatenate([rows, rows[:, -1:]], 1) if rows.shape[1] % 2 else rows.copy()


def _translator(op: str, source: str, result: str) -> Callable[..., None]:
    def translate(
        record: Record, inputs: list[Any], outputs: list[Array], attributes: dict[str, Any]
    ) -> None:
        x, scale, zero = with_absent(inputs, 3)
        axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
        if block:
            x, y, scale, zero = (_along(t, axis) for t in (x, outputs[0], scale, zero))
        else:
            x, y = (_by_scale(t, axis, scale.size) for t in (x, outputs[0]))
            scale, zero = (t if t is None else t.reshape(-1, 1) for t in (scale, zero))
        tensors = {source: x, "scale": scale}
        if zero is not None and "int" in zero.dtype.name:
            tensors["zero_point"] = zero.astype(np.int32)
        elif zero is not None and zero.astype(np.float64).any():
            raise opcase.NotSupported(f"{op} has no zero point for {zero.dtype}")
        params = {"block_rows": int(scale.size > 1), "block_cols": block}
        record(op, tensors, params=params, outputs={result: y})

    return translate


NODES = {
    "QuantizeLinear": _translator("quantize", "x", "q"),
    "DequantizeLinear": _translator("dequantize", "q", "y"),
}
