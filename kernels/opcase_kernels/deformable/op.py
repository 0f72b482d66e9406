"""Signatures and references of deformable convolution and deformable attention."""

import math
from functools import partial
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.bilinear import Samples, zero_padded
from opcase_kernels.common import Array, Shape, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.drawing import between, clear_of_jumps, gap_to_whole
from opcase_kernels.regions import MAP, nhwc


def _offsets(rng: opcase.Rng, shape: Shape, F: str) -> Array:
    return clear_of_jumps(lambda: rng.uniform(-2.5, 2.5, shape), gap_to_whole, F)


def _size_out(axis: int, size: str, kernel: str) -> str:
    padded = f"{size} + pad[{2 * axis}] + pad[{2 * axis + 1}]"
    return f"({padded} - dilation[{axis}] * ({kernel} - 1) - 1) // stride[{axis}] + 1"


_MASK = "F[N, H_out, W_out, deformable_group * kernel_h * kernel_w]"
_OFFSET = "F[N, H_out, W_out, deformable_group * kernel_h * kernel_w * 2]"
_FILTER = nhwc("F[K, kernel_h, kernel_w, C // conv_group]")
_RESULT = nhwc("F[N, H_out, W_out, K]")
_SAMPLED = {
    "x": nhwc(MAP),
    "offset": nhwc(_OFFSET, data=_offsets),
    "mask": nhwc(f"{_MASK}?", data=between(0, 1)),
}
_DCN = floats(
    "dimnb == 4 and len(pad) == 4 and len(stride) == len(dilation) == 2",
    "min(pad) >= 0 and min(min(stride), min(dilation), deformable_group, conv_group) > 0",
    "C % deformable_group == C % conv_group == K % conv_group == 0",
    "im2col_step > 0 and N % im2col_step == 0",
    "min(N, H, W, C, kernel_h, kernel_w, H_out, W_out) > 0",
    N=2,
    H=5,
    W=7,
    kernel_h=3,
    kernel_w=2,
    dimnb=4,
    im2col_step=1,
    pad=(0, 0, 0, 0),
    stride=(1, 1),
    dilation=(1, 1),
    C=lambda conv_group, deformable_group: 2 * conv_group * deformable_group,
    K=lambda conv_group: 3 * conv_group,
    hints=["compute_type"],
)
_DCN["derived"] = {"H_out": _size_out(0, "H", "kernel_h"), "W_out": _size_out(1, "W", "kernel_w")}
_DCN["message"] = "dcn_param"


class _Columns:
    """The samples of one call, with the axes [N, H_out, W_out, kernel row, column, group]."""

    def __init__(self, x: Array, offset: Array, mask: Array | None, kernel: Shape, p: Any) -> None:
        (N, H, W, C), D = x.shape, p["deformable_group"]
        self._groups = p["conv_group"]
        # The offsets and the mask have the group before the kernel's axes.
        self._stored = (*offset.shape[:3], D, *kernel)
        down, across = np.moveaxis(offset.reshape(*self._stored, 2), (6, 3), (0, 6))
        n, i, j, a, e, d = np.ix_(*map(np.arange, down.shape))
        Y = (i * p["stride"][0] - p["pad"][0] + a * p["dilation"][0]).astype(x.dtype) + down
        X = (j * p["stride"][1] - p["pad"][2] + e * p["dilation"][1]).astype(x.dtype) + across
        self.samples = Samples(zero_padded(Y, H), zero_padded(X, W), W, n * H * W * D + d, D)
        self.rows = x.reshape(N * H * W * D, C // D)
        mask = np.ones(self._stored, x.dtype) if mask is None else mask.reshape(self._stored)
        self.mask = np.moveaxis(mask, 3, 5)[..., None]
        self.values = self.samples.of(self.rows)

    def matrices(self) -> Array:
        """For each group of filters: the masked values, as [position, kernel * its channels]."""
        positions, taps = math.prod(self._stored[:3]), math.prod(self._stored[4:])
        masked: Array = (self.values * self.mask).reshape(positions, taps, self._groups, -1)
        return np.moveaxis(masked, 2, 0).reshape(self._groups, positions, -1)


def _by_group(dy: Array, groups: int) -> Array:
    """As [group, position, its filters]."""
    return dy.reshape(math.prod(dy.shape[:3]), groups, dy.shape[3] // groups).swapaxes(0, 1)


def _filters(w: Array, groups: int) -> Array:
    return w.reshape(groups, len(w) // groups, math.prod(w.shape[1:]))


@opcase.op(inputs={**_SAMPLED, "w": _FILTER, "bias": "F[K]?"}, outputs={"y": _RESULT}, **_DCN)
def dcn_forward(
    x: Array, offset: Array, mask: Array | None, w: Array, bias: Array | None, **p: Any
) -> Array:
    """Convolution whose every tap is a bilinear sample, moved by an offset and scaled by a mask.

    The offsets' last axis is [deformable_group, kernel_h, kernel_w, (y, x)], the map is 0 outside,
    and `pad` is (top, bottom, left, right). It is torchvision's deform_conv2d and mmcv's
    modulated_deform_conv2d, with channels last and padding that need not be symmetric.
    """
    columns = _Columns(x, offset, mask, w.shape[1:3], p).matrices()
    y = (columns @ _filters(w, p["conv_group"]).swapaxes(1, 2)).swapaxes(0, 1)
    return np.asarray(y.reshape(*offset.shape[:3], len(w)) + (0 if bias is None else bias))


@opcase.op(
    inputs={**_SAMPLED, "w": _FILTER, "dy": _RESULT},
    outputs={"dx": nhwc(MAP), "doffset": nhwc(_OFFSET), "dmask": nhwc(f"{_MASK} if mask.present")},
    **_DCN,
    **gradient_of("dcn_forward", "y", *_SAMPLED),
    decided_per=["N", "H_out", "W_out"],
)
def dcn_backward_data(
    x: Array, offset: Array, mask: Array | None, w: Array, dy: Array, **p: Any
) -> tuple[Array, ...]:
    """The gradients of dcn_forward in x, the offsets and the mask: torchvision's, channels last.

    At a whole coordinate the slope is that to the right. MLU-OPS' own baseline is wrong for several
    conv_groups with an im2col_step below N.
    """
    columns, G = _Columns(x, offset, mask, w.shape[1:3], p), p["conv_group"]
    spread = (_by_group(dy, G) @ _filters(w, G)).reshape(G, -1, math.prod(w.shape[1:3]), w.shape[3])
    spread = np.moveaxis(spread, 0, 2).reshape(columns.values.shape)
    masked = spread * columns.mask
    doffset = np.moveaxis(np.stack(columns.samples.slopes(columns.rows, masked), -1), 5, 3)
    dmask = np.moveaxis((spread * columns.values).sum(-1), 5, 3).reshape(*offset.shape[:3], -1)
    return columns.samples.matrix().T.times(masked, x.shape), doffset.reshape(offset.shape), dmask


@opcase.op(
    inputs={**_SAMPLED, "dy": _RESULT},
    outputs={"dw": _FILTER, "dbias": "F[K]?"},
    **_DCN,
    **gradient_of("dcn_forward", "y", "w", "bias"),
)
def dcn_backward_weight(
    x: Array, offset: Array, mask: Array | None, dy: Array, *, spec: opcase.Spec, **p: Any
) -> tuple[Array, Array]:
    """The gradients of dcn_forward in the filter and the bias: torchvision's, channels last."""
    shape = present(spec, "dw").shape
    columns = _Columns(x, offset, mask, shape[1:3], p).matrices()
    dw = _by_group(dy, p["conv_group"]).swapaxes(1, 2) @ columns
    return dw.reshape(shape), dy.sum((0, 1, 2))


def _level_shapes(L: int, T: int) -> Array:
    """Each level has about half of the pixels that are left, and few are square."""
    shapes = []
    for later in reversed(range(L)):
        pixels = max((T - later) * 2 // 3, 1) if later else T
        height = max(h for h in range(1, math.isqrt(pixels) + 1) if later or pixels % h == 0)
        shapes.append((height, pixels // height))
        T -= height * (pixels // height)
    return np.array(shapes).reshape(L, 2)


def _in_pixels(loc: Array, shapes: Array) -> Any:
    return loc * shapes[:, None, ::-1].astype(loc.dtype) - 0.5


def _locations(rng: opcase.Rng, shape: Shape, shapes: Array, F: str) -> Array:
    draw = partial(rng.uniform, -0.2, 1.2, shape)
    return clear_of_jumps(draw, lambda loc: gap_to_whole(_in_pixels(loc, shapes)), F)


def _level_samples(value: Array, shapes: Array, starts: Array, loc: Array) -> Samples:
    B, T, M, _ = value.shape
    if (shapes < 0).any() or (starts < 0).any() or (starts + shapes.prod(1) > T).any():
        raise opcase.BadParam(f"shapes and starts describe a level outside the {T} pixels of value")
    at, (H, W) = _in_pixels(loc, shapes), shapes.T[..., None]
    pixel = np.arange(B).reshape(B, 1, 1, 1, 1) * T + starts[:, None]
    first = pixel * M + np.arange(M)[:, None, None]
    return Samples(zero_padded(at[..., 1], H), zero_padded(at[..., 0], W), W, first, M)


_VALUE, _LOC, _WEIGHT = "F[B, T, M, C]", "F[B, Q, M, L, P, 2]", "F[B, Q, M, L, P]"
_LEVELS = {
    "value": Tensor(_VALUE),
    "shapes": Tensor("int32[L, 2]", data=_level_shapes),
    "starts": Tensor("int32[L]", data=lambda shapes: np.cumsum(shapes.prod(1)) - shapes.prod(1)),
    "loc": Tensor(_LOC, data=_locations),
    "weight": Tensor(_WEIGHT, data=between(0, 1)),
}
_RULES = "min(B, Q, M, C, im2col_step) > 0", "B % min(B, im2col_step) == 0", "T >= L"
_ATTENTION = floats(*_RULES, B=2, M=3, C=5, Q=7, L=2, P=4, T=lambda L: 21 * L)


@opcase.op(inputs=_LEVELS, outputs={"y": "F[B, Q, M, C]"}, **_ATTENTION)
def ms_deform_attn_forward(
    value: Array, shapes: Array, starts: Array, loc: Array, weight: Array
) -> Array:
    """For each query and head, the weighted sum of P bilinear samples in each of L maps.

    Map l has shapes[l] = (height, width), begins at pixel starts[l], and is 0 outside. A location
    is (x, y), with 0 and 1 at the map's outer edges: PyTorch's grid_sample at 2 loc - 1, without
    align_corners. It is mmcv's multi_scale_deform_attn, which merges M and C in its output.
    """
    samples = _level_samples(value, shapes, starts, loc).of(value)
    return np.asarray((samples * weight[..., None]).sum((3, 4)))


@opcase.op(
    inputs={**_LEVELS, "dy": "F[B, Q, M, C]"},
    outputs={"dvalue": _VALUE, "dloc": _LOC, "dweight": _WEIGHT},
    **_ATTENTION,
    **gradient_of("ms_deform_attn_forward", "y", "value", "loc", "weight"),
    decided_per=["B", "Q", "M", "L", "P"],
)
def ms_deform_attn_backward(
    value: Array, shapes: Array, starts: Array, loc: Array, weight: Array, dy: Array
) -> tuple[Array, Array, Array]:
    """The gradients of ms_deform_attn_forward. They are mmcv's, whose dy merges M and C."""
    samples = _level_samples(value, shapes, starts, loc)
    dy = dy[:, :, :, None, None]
    weighted = dy * weight[..., None]
    sizes = shapes[:, None, ::-1].astype(loc.dtype)
    dloc = np.stack(samples.slopes(value, weighted)[::-1], -1) * sizes
    return samples.matrix().T.times(weighted, value.shape), dloc, (samples.of(value) * dy).sum(-1)
