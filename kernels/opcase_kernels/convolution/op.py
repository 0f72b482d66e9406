"""Signatures and references. Each reference is one matrix product for each filter tap."""

import math
from collections.abc import Iterator
from typing import Any

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Shape, present
from opcase_kernels.convolution import masks
from opcase_kernels.convolution.windows import Axis, flat_reads, inside_reads, spatial_axes

IMAGE_LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC", "nChw8c", "nChw16c")
FILTER_LAYOUTS = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC", "DHWCN")

_INPUT = "F[N, C, *I]"
_FILTER = "F[K, C // group_count, *R]"
_OUTPUT = "F[N, K, *O]"
_SIZES = "Index[len(I) + 2]"


def _output_size(
    I: Shape, R: Shape, stride: Shape, dilation: Shape, pad: Shape, pad_mode: str
) -> Shape:
    return tuple(axis.outputs for axis in spatial_axes(I, R, stride, dilation, pad, pad_mode))


def _check(C: int, K: int, I: Shape, dimnb: int, group_count: int) -> None:
    if dimnb not in (0, len(I) + 2):
        raise opcase.BadParam(f"dimnb must be the input's rank, {len(I) + 2}, but is {dimnb}")
    if group_count < 1:
        raise opcase.BadParam(f"group_count must be positive but is {group_count}")
    for count, side in ((C, "input"), (K, "output")):
        if count % group_count:
            raise opcase.BadParam(
                f"group_count must divide the {side} channels, {count}, but is {group_count}"
            )


def _check_forward(C: int, K: int, I: Shape, R: Shape, dimnb: int, group_count: int) -> None:
    _check(C, K, I, dimnb, group_count)
    if 0 in (C, K, *R):
        raise opcase.BadParam("w must not be empty")


_SHARED: dict[str, Any] = {
    "message": "convolution_forward_param",
    # The cast mode concerns quantised integers, which the dtypes rule out.
    "hints": [
        *("algo", "algo_id", "version", "compute_type", "allow_tf32"),
        *("cast_mode", "filter_reorder_type", "bias_reorder_type"),
    ],
    "derived": {"O": _output_size},
    "defaults": {
        "N": 2,
        "C": lambda group_count: 3 * group_count,
        "K": lambda group_count: 4 * group_count,
        "I": lambda dimnb=0, R=(): (6, 7, 5) if dimnb == 5 or len(R) == 3 else (6, 7),
        "R": lambda I: tuple(min(max(size, 1), 3) for size in I),
        "dimnb": lambda I: len(I) + 2,
        "stride": lambda I: (1,) * len(I),
        "dilation": lambda I: (1,) * len(I),
    },
    "work": "2 * N * K * (C // group_count) * prod(R) * prod(O)",
    "portable": True,
}


@opcase.op(
    inputs={
        "x": Tensor(_INPUT, layouts=IMAGE_LAYOUTS, unread=masks.between_windows),
        "w": Tensor(_FILTER, layouts=FILTER_LAYOUTS),
        "bias": "F[K]?",
    },
    outputs={"y": Tensor(_OUTPUT, layouts="x", accept=masks.weight_on_padding)},
    dtypes={"F": FLOATS},
    check=_check_forward,
    **_SHARED,
)
def convolution_forward(
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    stride: Shape = (),
    dilation: Shape = (),
    pad: Shape = (),
    pad_mode: str = "PAD_EXPLICIT",
    group_count: int = 1,
) -> Array:
    """y[n, k, o] = bias[k] + sum of x[n, c, o * stride + r * dilation - before] * w[k, c, r].

    A 2-D or 3-D cross-correlation, over the taps r and the channels c of k's group; x is zero
    outside its bounds. group_count = C is depthwise. `pad` has (before, after), or one value, for
    each axis; PAD_SAME gives ceil(I / stride) outputs and puts an odd pad's extra position after.
    A filter that overhangs the padded input gives an empty output, and BAD_PARAM from two strides
    on. An empty filter is BAD_PARAM. `algo` is a preference: a kernel takes another path where
    that one does not apply. Where a non-finite weight meets the padding, any value passes.
    """
    xp = opcase.namespace(x)
    axes = spatial_axes(x.shape[2:], w.shape[2:], stride, dilation, pad, pad_mode)
    size = tuple(axis.outputs for axis in axes)
    filters = _filters(w, group_count)
    sums = xp.zeros((group_count, len(w) // group_count, len(x) * math.prod(size)), dtype=x.dtype)
    for tap, read in enumerate(_read_by_taps(x, axes, group_count)):
        sums += filters[tap] @ read
    y: Array = sums.reshape(len(w), len(x), *size).swapaxes(0, 1)
    return y if bias is None else y + bias.reshape(-1, *(1,) * len(axes))


@opcase.op(
    inputs={
        "input_sizes": _SIZES,
        "w": Tensor(_FILTER, layouts=FILTER_LAYOUTS),
        "dy": Tensor(_OUTPUT, layouts=IMAGE_LAYOUTS),
    },
    outputs={"dx": Tensor(_INPUT, layouts="dy", accept=masks.weight_on_inserted_zeros)},
    dtypes={"F": FLOATS, "Index": ("int32", "int64")},
    check=_check,
    dims_of={"input_sizes": "dx"},
    forward="convolution_forward",
    gradients={"dx": "x", "dy": "y"},
    **_SHARED,
)
def convolution_backward_data(
    input_sizes: Array,
    w: Array,
    dy: Array,
    *,
    spec: opcase.Spec,
    stride: Shape = (),
    dilation: Shape = (),
    pad: Shape = (),
    pad_mode: str = "PAD_EXPLICIT",
    group_count: int = 1,
) -> Array:
    """dx[n, c, o * stride + r * dilation - before] accumulates dy[n, k, o] * w[k, c, r].

    The gradient of convolution_forward in x, with the same parameters; also a transposed
    convolution. Positions that no window touches are zero. input_sizes lists dx's dims in the
    order of dx's layout, and dy has the forward output's shape; anything else is BAD_PARAM.
    The filter may be empty. A channel with a non-finite weight may be NaN anywhere.
    """
    shape = _listed_shape("input_sizes", input_sizes, "dx", spec)
    axes = spatial_axes(shape[2:], w.shape[2:], stride, dilation, pad, pad_mode)
    filters, incoming = _filters(w, group_count), _matrices(dy.swapaxes(0, 1), group_count)
    batch, channels, *size = shape
    dx = opcase.namespace(dy).zeros((channels, batch, *size), dtype=dy.dtype)
    for tap, (outputs, inputs) in enumerate(inside_reads(axes)):
        products = filters[tap].swapaxes(-1, -2) @ incoming
        dx[(..., *inputs)] += products.reshape(channels, batch, *dy.shape[2:])[(..., *outputs)]
    by_image: Array = dx.swapaxes(0, 1)
    return by_image


@opcase.op(
    inputs={
        "x": Tensor(_INPUT, layouts=IMAGE_LAYOUTS, unread=masks.between_windows),
        "filter_sizes": _SIZES,
        "dy": Tensor(_OUTPUT, layouts="x"),
    },
    outputs={"dw": Tensor(_FILTER, layouts=FILTER_LAYOUTS, accept=masks.gradient_on_padding)},
    dtypes={"F": FLOATS, "Index": ("int32", "int64")},
    check=_check,
    dims_of={"filter_sizes": "dw"},
    forward="convolution_forward",
    gradients={"dw": "w", "dy": "y"},
    **_SHARED,
)
def convolution_backward_filter(
    x: Array,
    filter_sizes: Array,
    dy: Array,
    *,
    spec: opcase.Spec,
    stride: Shape = (),
    dilation: Shape = (),
    pad: Shape = (),
    pad_mode: str = "PAD_EXPLICIT",
    group_count: int = 1,
) -> Array:
    """dw[k, c, r] = sum over n and o of x[n, c, o * stride + r * dilation - before] * dy[n, k, o].

    The gradient of convolution_forward in w, with the same parameters. An empty batch gives
    zeros. filter_sizes lists dw's dims in the order of dw's layout, and dy has the forward
    output's shape; anything else is BAD_PARAM. The filter may be empty. Where a non-finite dy
    meets the padding, any value passes.
    """
    shape = _listed_shape("filter_sizes", filter_sizes, "dw", spec)
    axes = spatial_axes(x.shape[2:], shape[2:], stride, dilation, pad, pad_mode)
    xp = opcase.namespace(x)
    incoming = _matrices(dy.swapaxes(0, 1), group_count)
    taps = [incoming @ read.swapaxes(-1, -2) for read in _read_by_taps(x, axes, group_count)]
    dw: Array = xp.stack(taps, axis=-1).reshape(shape) if taps else xp.zeros(shape, dtype=x.dtype)
    return dw


def _matrices(by_channel: Array, groups: int) -> Array:
    """[channel, n, ...] as [group, channel, n and position].

    With the batch as an axis of a product, PyTorch would copy the filter for each image.
    """
    channels, *others = by_channel.shape
    return by_channel.reshape(groups, channels // groups, math.prod(others))


def _filters(w: Array, groups: int) -> Array:
    """As [tap, group, output channel, input channel]."""
    count, channels, *size = w.shape
    taps = math.prod(size)
    # Flattening makes the dense copy that a fast product needs.
    by_tap = w.reshape(count * channels, taps).T.ravel()
    return by_tap.reshape(taps, groups, count // groups, channels)


def _read_by_taps(x: Array, axes: list[Axis], groups: int) -> Iterator[Array]:
    """What each tap in turn reads, as [group, channel, n and output position]."""
    xp = opcase.namespace(x)
    batch, channels, *size = x.shape
    images = x.reshape(batch, channels, math.prod(size)).swapaxes(0, 1)
    # One more position, a zero, is what all reads outside the image get.
    padded = xp.concat([images, xp.zeros((channels, batch, 1), dtype=x.dtype)], axis=-1)
    for read in flat_reads(axes, xp):
        yield _matrices(xp.take(padded, read, axis=2), groups)


def _listed_shape(name: str, sizes: Array, output: str, spec: opcase.Spec) -> Shape:
    """The logical shape of the output whose dims an input must list."""
    tensor = present(spec, output)
    if tuple(sizes.tolist()) != tensor.shape:
        raise opcase.BadParam(
            f"{name} must list the dims of {output}, {list(tensor.shape)}, but is {sizes.tolist()}"
        )
    return tensor.logical_shape
