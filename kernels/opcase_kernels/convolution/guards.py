"""The kernels' guards. A path needs a Problem, and only these make one, so no path can skip them.

They are written apart from the signature, which `opcase guards` then holds them to.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import opcase
from opcase import BadParam, NotSupported
from opcase_kernels.common import FLOATS, Shape, present
from opcase_kernels.convolution.problem import Problem

Params = Mapping[str, Any]

_PLAIN_RANKS = {"NCHW": 4, "NHWC": 4, "NCDHW": 5, "NDHWC": 5}
_IMAGE_RANKS = _PLAIN_RANKS | {"nChw8c": 4, "nChw16c": 4}
_FILTER_RANKS = _PLAIN_RANKS | {"HWCN": 4, "DHWCN": 5}
_INDEX_TYPES = ("int32", "int64")


def check_forward(spec: opcase.Spec, params: Params) -> Problem:
    bias = spec.get("bias")
    _check_layouts(spec, "x", "w", "y")
    if bias:
        _check_rank("bias", bias, 1)
    _check_floats(spec, "x", "w", "y", *(["bias"] if bias else []))
    if not present(spec, "w").size:
        raise BadParam("w must not be empty")
    problem = _check_geometry(spec, params, "x", "w", "y")
    if bias:
        _check_shape("bias", bias.shape, problem.w_shape[:1])
    return problem


def check_backward_data(input_sizes: Any, spec: opcase.Spec, params: Params) -> Problem:
    _check_rank("input_sizes", present(spec, "input_sizes"), 1)
    _check_layouts(spec, "dx", "w", "dy")
    _check_floats(spec, "w", "dy", "dx")
    _check_sizes(spec, "input_sizes", input_sizes, "dx")
    return _check_geometry(spec, params, "dx", "w", "dy")


def check_backward_filter(filter_sizes: Any, spec: opcase.Spec, params: Params) -> Problem:
    _check_rank("filter_sizes", present(spec, "filter_sizes"), 1)
    _check_layouts(spec, "x", "dw", "dy")
    _check_floats(spec, "x", "dy", "dw")
    _check_sizes(spec, "filter_sizes", filter_sizes, "dw")
    return _check_geometry(spec, params, "x", "dw", "dy")


def _check_rank(name: str, tensor: opcase.TensorSpec, rank: int, why: str = "") -> None:
    if len(tensor.shape) != rank:
        raise BadParam(f"{name} must be rank {rank}{why} but is rank {len(tensor.shape)}")


def _check_shape(name: str, shape: Shape, wanted: Shape, kind: str = "shape") -> None:
    if shape != wanted:
        raise BadParam(f"{name} has {kind} {list(shape)} but must be {list(wanted)}")


def _check_layouts(spec: opcase.Spec, x: str, w: str, y: str) -> None:
    for name, ranks in ((x, _IMAGE_RANKS), (w, _FILTER_RANKS), (y, _IMAGE_RANKS)):
        tensor = present(spec, name)
        if tensor.layout not in ranks:
            raise BadParam(f"{name} has the layout {tensor.layout}, not one of {', '.join(ranks)}")
        _check_rank(name, tensor, ranks[tensor.layout], f" in {tensor.layout}")
        _check_rank(name, tensor, len(present(spec, x).shape), f" like {x}")


def _check_dtype(name: str, tensor: opcase.TensorSpec, allowed: Sequence[str]) -> None:
    if tensor.dtype not in allowed:
        raise NotSupported(f"{name} has dtype {tensor.dtype} but must be {' or '.join(allowed)}")


def _check_floats(spec: opcase.Spec, first: str, *others: str) -> None:
    _check_dtype(first, present(spec, first), FLOATS)
    for name in others:
        _check_dtype(name, present(spec, name), [present(spec, first).dtype])


def _check_sizes(spec: opcase.Spec, name: str, values: Any, output: str) -> None:
    dims = present(spec, output).shape
    _check_dtype(name, present(spec, name), _INDEX_TYPES)
    _check_shape(name, present(spec, name).shape, (len(dims),))
    listed = values.tolist()
    if listed != list(dims):
        raise BadParam(f"{name} must list the dims of {output}, {list(dims)}, but is {listed}")


def _check_geometry(spec: opcase.Spec, params: Params, x: str, w: str, y: str) -> Problem:
    x_shape, w_shape, y_shape = (present(spec, name).logical_shape for name in (x, w, y))
    rank, groups = len(x_shape), params["group_count"]
    if params["dimnb"] and params["dimnb"] != rank:
        raise BadParam(f"dimnb must be the input's rank, {rank}, but is {params['dimnb']}")
    _check_groups(groups, x_shape[1], w_shape[0])
    _check_shape(w, w_shape, (w_shape[0], x_shape[1] // groups, *w_shape[2:]), "logical shape")

    strides, dilations = (_positive_list(params, name, rank - 2) for name in ("stride", "dilation"))
    sizes = x_shape[2:]
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(w_shape[2:], dilations, strict=True)]
    before, after = _explicit_padding(params, rank - 2)
    if params["pad_mode"] == "PAD_SAME":
        outputs = [
            (size + stride - 1) // stride for size, stride in zip(sizes, strides, strict=True)
        ]
        # The last window starts (size - 1) % stride short of the last position.
        totals = [
            max(reach - 1 - (size - 1) % stride, 0)
            for size, reach, stride in zip(sizes, reaches, strides, strict=True)
        ]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    else:
        padded = map(sum, zip(before, sizes, after, strict=True))
        outputs = list(map(_window_count, padded, reaches, strides))
    _check_shape(y, y_shape, (x_shape[0], w_shape[0], *outputs), "logical shape")
    image = present(spec, x)
    return Problem(
        x_shape, w_shape, y_shape, groups, strides, dilations, before, after,
        data_format=image.layout, dtype=image.dtype,
    )  # fmt: skip


def _check_groups(groups: int, inputs: int, outputs: int) -> None:
    if groups < 1:
        raise BadParam(f"group_count must be positive but is {groups}")
    if inputs % groups:
        raise BadParam(f"group_count must divide the input channels, {inputs}, but is {groups}")
    if outputs % groups:
        raise BadParam(f"group_count must divide the output channels, {outputs}, but is {groups}")


def _positive_list(params: Params, name: str, axes: int) -> Shape:
    values = tuple(params[name]) or (1,) * axes
    if len(values) != axes:
        raise BadParam(f"{name} must have {axes} values but has {len(values)}")
    if min(values) < 1:
        raise BadParam(f"{name} must be positive but is {list(values)}")
    return values


def _explicit_padding(params: Params, axes: int) -> tuple[Shape, Shape]:
    pad = tuple(params["pad"]) or (0,) * axes
    if len(pad) not in (axes, 2 * axes):
        raise BadParam(f"pad must have {axes} or {2 * axes} values but has {len(pad)}")
    if min(pad) < 0:
        raise BadParam(f"pad must not be negative but is {list(pad)}")
    if max(pad) and params["pad_mode"] != "PAD_EXPLICIT":
        raise BadParam(f"pad must be zero with {params['pad_mode']} but is {list(pad)}")
    return (pad, pad) if len(pad) == axes else (pad[::2], pad[1::2])


def _window_count(padded: int, reach: int, stride: int) -> int:
    if reach - padded >= 2 * stride:
        raise BadParam(
            f"the output size would be negative: a filter reaches over {reach} of {padded}"
        )
    return (padded - reach) // stride + 1 if padded >= reach else 0
