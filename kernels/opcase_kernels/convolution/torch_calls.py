"""PyTorch's convolution calls as our ops.

A 1-D convolution is a 2-D one of height 1. A transposed convolution is the data gradient of the
plain one, so its own gradients are that one's forward pass and filter gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcase_kernels.common import Record

_CHANNELS_FIRST = {4: "NCHW", 5: "NCDHW"}
_CHANNELS_LAST = {4: ("NHWC", torch.channels_last), 5: ("NDHWC", torch.channels_last_3d)}


def convolution(
    record: Record,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> None:
    if weight.ndim not in (3, 4, 5):
        return
    axes = weight.ndim - 2
    params = _params(axes, stride, padding, dilation, groups)
    if not transposed:
        _forward(record, _planar(input), _planar(weight), bias, params)
        return
    extras = _per_axis(output_padding, axes, 0)
    if _adds_a_window(extras, params):
        return
    dy, w = _planar(input), _planar(weight)
    sizes = [
        (size - 1) * params["stride"][axis]
        - 2 * params["pad"][2 * axis]
        + (w.shape[2 + axis] - 1) * params["dilation"][axis]
        + 1
        + extras[axis]
        for axis, size in enumerate(dy.shape[2:])
    ]
    _backward_data(record, (len(dy), w.shape[1] * groups, *sizes), w, dy, params)


def convolution_backward(
    record: Record,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> None:
    if weight.ndim not in (3, 4, 5):
        return
    axes = weight.ndim - 2
    params = _params(axes, stride, padding, dilation, groups)
    if transposed and _adds_a_window(_per_axis(output_padding, axes, 0), params):
        return
    x, dy = map(_planar, (grad_output, input) if transposed else (input, grad_output))
    w = _planar(weight)
    if output_mask[0] and transposed:
        _forward(record, x, w, None, params)
    elif output_mask[0]:
        _backward_data(record, x.shape, w, dy, params)
    if output_mask[1]:
        _backward_filter(record, x, w, dy, params)


def _forward(record: Record, x: Tensor, w: Tensor, bias: Tensor | None, params: Any) -> None:
    inputs, layouts = _stated(x=x, w=w)
    if bias is not None:
        inputs["bias"] = bias
    record("convolution_forward", inputs, params=params, layouts=layouts | {"y": layouts["x"]})


def _backward_data(
    record: Record, x_shape: Sequence[int], w: Tensor, dy: Tensor, params: Any
) -> None:
    inputs, layouts = _stated(w=w, dy=dy)
    layouts["dx"] = layouts["dy"]
    sizes, dx = _result(x_shape, layouts["dx"], dy.dtype)
    inputs = {"input_sizes": sizes, **inputs}
    record("convolution_backward_data", inputs, params=params, layouts=layouts, outputs={"dx": dx})


def _backward_filter(record: Record, x: Tensor, w: Tensor, dy: Tensor, params: Any) -> None:
    stated, layouts = _stated(x=x, dy=dy)
    layouts["dw"] = _layout(w)
    sizes, dw = _result(w.shape, layouts["dw"], w.dtype)
    inputs = {"x": stated["x"], "filter_sizes": sizes, "dy": stated["dy"]}
    record(
        "convolution_backward_filter", inputs, params=params, layouts=layouts, outputs={"dw": dw}
    )


def _params(
    axes: int, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> dict[str, Any]:
    return {
        "dimnb": max(axes, 2) + 2,
        "pad": tuple(amount for amount in _per_axis(padding, axes, 0) for _side in range(2)),
        "stride": _per_axis(stride, axes, 1),
        "dilation": _per_axis(dilation, axes, 1),
        "group_count": groups,
    }


def _per_axis(values: Sequence[int], axes: int, neutral: int) -> tuple[int, ...]:
    """PyTorch lets one value stand for every axis."""
    listed = tuple(values) * (axes if len(values) == 1 else 1)
    return (neutral, *listed) if axes == 1 else listed


def _adds_a_window(output_padding: Sequence[int], params: Any) -> bool:
    """With dilation, PyTorch allows so much output padding that no plain convolution matches."""
    return any(extra >= step for extra, step in zip(output_padding, params["stride"], strict=True))


def _planar(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.ndim == 3 else tensor


def _layout(tensor: Tensor) -> str:
    tag, memory_format = _CHANNELS_LAST[tensor.ndim]
    is_last = tensor.is_contiguous(memory_format=memory_format) and not tensor.is_contiguous()
    return tag if is_last else _CHANNELS_FIRST[tensor.ndim]


def _stated(**tensors: Tensor) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Views whose axes are in their layouts' order, and those layouts."""
    layouts = {name: _layout(tensor) for name, tensor in tensors.items()}
    views = {
        name: tensor.movedim(1, -1) if layouts[name].endswith("C") else tensor
        for name, tensor in tensors.items()
    }
    return views, layouts


def _result(shape: Sequence[int], layout: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The input that lists a gradient's dims, and a stand-in for the gradient, without data."""
    dims = (shape[0], *shape[2:], shape[1]) if layout.endswith("C") else tuple(shape)
    sizes = torch.tensor(dims, dtype=torch.int32, device="cpu")
    return sizes, torch.empty(dims, dtype=dtype, device="meta")


CALLS = {"convolution": convolution, "convolution_backward": convolution_backward}
