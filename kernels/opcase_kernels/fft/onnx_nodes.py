"""ONNX's DFT as `fft`."""

from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Record, with_absent


def _rows(tensor: Array, axis: int) -> Array:
    """[batch, length], from a tensor whose last axis holds one real or two complex parts."""
    parts = np.moveaxis(tensor, axis, -2)
    parts = np.ascontiguousarray(parts).reshape(-1, *parts.shape[-2:])
    if parts.shape[-1] == 2:
        parts = parts.view(np.result_type(parts, np.complex64))
    return parts[..., 0]


def _dft(
    record: Record, inputs: list[Any], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    signal, length, axis = with_absent(inputs, 3)
    if signal.dtype not in (np.float32, np.float64):
        raise opcase.NotSupported(f"a DFT in {signal.dtype} is not translated")
    if axis is None and "axis" not in attributes and signal.ndim > 3:
        raise opcase.NotSupported("the default axis depends on the opset")
    axis = attributes.get("axis", 1) if axis is None else int(axis)
    inverse, onesided = attributes.get("inverse", 0), attributes.get("onesided", 0)
    x, y = _rows(signal, axis), _rows(outputs[0], axis)
    if not onesided:
        x = x.astype(y.dtype)
    elif np.iscomplexobj(x) == np.iscomplexobj(y):
        raise opcase.NotSupported("a one-sided transform needs one real side")
    n = int(length) if length is not None else (y if inverse else x).shape[-1]
    params = {"n": (n,), "direction": inverse, "scale_factor": 1 / n if inverse else 1.0}
    record("fft", {"x": x}, params=params, outputs={"y": y})


NODES = {"DFT": _dft}
