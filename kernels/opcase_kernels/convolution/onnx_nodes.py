"""ONNX's Conv and ConvTranspose as our ops. A 1-D convolution is a 2-D one of height 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Record, Shape

Tensors = Sequence[Any]
Attributes = Mapping[str, Any]

_LAYOUTS = {4: "NCHW", 5: "NCDHW"}


def conv(record: Record, inputs: Tensors, outputs: Tensors, attributes: Attributes) -> None:
    x, w, y = _planar(inputs[0]), _planar(inputs[1]), _planar(outputs[0])
    params = _params(w, attributes)
    mode = attributes.get("auto_pad", "NOTSET")
    if mode == "SAME_LOWER":
        totals = [max(extra, 0) for extra in _overhangs(x, w, y, params)]
        params["pad"] = _interleaved([t - t // 2 for t in totals], [t // 2 for t in totals])
    elif mode == "NOTSET":
        params["pad"] = _interleaved(*_explicit_pads(w, attributes))
    else:
        params["pad_mode"] = "PAD_VALID" if mode == "VALID" else "PAD_SAME"
    bias = {"bias": inputs[2]} if _has_bias(inputs) else {}
    record(
        "convolution_forward",
        {"x": x, "w": w, **bias},
        params=params,
        layouts=dict.fromkeys(("x", "w", "y"), _LAYOUTS[x.ndim]),
        outputs={"y": y},
    )


def conv_transpose(
    record: Record, inputs: Tensors, outputs: Tensors, attributes: Attributes
) -> None:
    if _has_bias(inputs):
        raise opcase.NotSupported("convolution_backward_data has no bias")
    dy, w, dx = _planar(inputs[0]), _planar(inputs[1]), _planar(outputs[0])
    params = _params(w, attributes)
    overhangs = _overhangs(dx, w, dy, params)
    mode = attributes.get("auto_pad", "NOTSET")
    if mode.startswith("SAME") or "output_shape" in attributes:
        extras = _per_axis(attributes.get("output_padding"), w, 0)
        totals = [max(over + extra, 0) for over, extra in zip(overhangs, extras, strict=True)]
        before = tuple(t // 2 if mode == "SAME_UPPER" else t - t // 2 for t in totals)
    else:
        before, _ = _explicit_pads(w, attributes)
    after = [over - first for over, first in zip(overhangs, before, strict=True)]
    if any(-last >= step for last, step in zip(after, params["stride"], strict=True)):
        raise opcase.NotSupported("the output is padded by a whole stride or more")
    params["pad"] = _interleaved(before, [max(last, 0) for last in after])
    record(
        "convolution_backward_data",
        {"input_sizes": np.array(dx.shape, np.int32), "w": w, "dy": dy},
        params=params,
        layouts=dict.fromkeys(("w", "dy", "dx"), _LAYOUTS[dx.ndim]),
        outputs={"dx": dx},
    )


def _has_bias(inputs: Tensors) -> bool:
    return len(inputs) > 2 and inputs[2] is not None


def _planar(array: Array) -> Array:
    if array.ndim not in (3, 4, 5):
        raise opcase.NotSupported(f"a convolution over {array.ndim - 2} axes")
    return array[:, :, None] if array.ndim == 3 else array


def _per_axis(values: Sequence[int] | None, w: Array, neutral: int) -> Shape:
    listed = tuple(values or ())
    return (neutral,) * (w.ndim - 2 - len(listed)) + listed


def _params(w: Array, attributes: Attributes) -> dict[str, Any]:
    return {
        "dimnb": w.ndim,
        "stride": _per_axis(attributes.get("strides"), w, 1),
        "dilation": _per_axis(attributes.get("dilations"), w, 1),
        "group_count": attributes.get("group", 1),
    }


def _explicit_pads(w: Array, attributes: Attributes) -> tuple[Shape, Shape]:
    """ONNX lists every axis' start, then every axis' end."""
    pads = attributes.get("pads", [])
    return _per_axis(pads[: len(pads) // 2], w, 0), _per_axis(pads[len(pads) // 2 :], w, 0)


def _interleaved(before: Sequence[int], after: Sequence[int]) -> Shape:
    return tuple(amount for sides in zip(before, after, strict=True) for amount in sides)


def _overhangs(x: Array, w: Array, y: Array, params: Attributes) -> list[int]:
    """By how much the windows together are longer than the input, on each axis."""
    axes = x.shape[2:], w.shape[2:], y.shape[2:], params["stride"], params["dilation"]
    return [
        (outputs - 1) * stride + (taps - 1) * dilation + 1 - size
        for size, taps, outputs, stride, dilation in zip(*axes, strict=True)
    ]


NODES = {"Conv": conv, "ConvTranspose": conv_transpose}
