"""Signatures and references of the ops that pool regions by bilinear samples."""

import math
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.bilinear import Taps, clamped_samples
from opcase_kernels.common import Array, Outputs, Shape, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.drawing import distinct
from opcase_kernels.gathering import Sparse, first_largest, picked
from opcase_kernels.regions import MAP, POOLED, SIZES, images, nhwc
from opcase_kernels.roi_align import bins

_NOT_EMPTY = "min(N, H, W, pooled_height, pooled_width) > 0"
_MAP, _POOLED, _ARGS = nhwc(MAP), nhwc(f"F{POOLED}"), f"F{POOLED} if pool_mode == 0"
_ROIS = Tensor("F[K, 5]", data=bins.regions, exact=[True] + 4 * [False])
_UPRIGHT = floats(_NOT_EMPTY, "pool_mode in (0, 1)", **SIZES, hints=["version"])


def _largest(x: Array, rois: Array, grid: bins.Grid, shape: Shape) -> tuple[Array, ...]:
    values = grid.samples(images(rois, len(x)), x.shape).of(x)
    winners = first_largest(values, grid.bins, math.prod(shape[:3]))
    y = picked(values, winners, float(np.finfo(np.float32).min))
    arg_y, arg_x = picked(grid.at[:, 0], winners, -1), picked(grid.at[:, 1], winners, -1)
    return y.reshape(shape), arg_x.reshape(shape), arg_y.reshape(shape)


def _is_as_large(x: Array, rois: Array, expected: Outputs, **p: Any) -> Array:
    """Samples in the flat rim of the map tie whatever the data is."""
    out, shape, roundoff = p["out"], expected["y"].shape, p["roundoff"]
    grid, error = bins.upright(rois, p), 4 * roundoff * max(x.shape[1:3])
    at = np.stack([out["arg_y"], out["arg_x"]], -1).reshape(-1, shape[3], 2)[grid.bins]
    best = expected["y"].reshape(-1, shape[3])[grid.bins] - error * np.abs(x).max()
    is_right = grid.samples(images(rois, len(x)), x.shape).of(x) >= best
    is_right &= np.isclose(at, grid.at[:, None], 4 * roundoff, error).all(-1)
    return Sparse(grid.bins, np.arange(grid.bins.size), 1).times(is_right * 1.0, shape) > 0


@opcase.op(
    inputs={"x": nhwc(MAP, data=distinct), "rois": _ROIS},
    outputs={"y": _POOLED} | dict.fromkeys(("arg_x", "arg_y"), nhwc(_ARGS, accept=_is_as_large)),
    **_UPRIGHT,
    message="roialign_param",
    decided_per=["K"],
)
def roialign_forward(x: Array, rois: Array, *, spec: opcase.Spec, **p: Any) -> Any:
    """The mean of bilinear samples in each bin of regions (image, x1, y1, x2, y2).

    Regions are scaled. If `aligned` they move by -1/2, and if not they are at least 1 wide. A bin
    has `sampling_ratio` samples each way, or with 0 its size rounded up in float32. The map's edge
    extends to -1 and to its length, and a sample beyond is 0. With pool_mode 0, y is the largest
    sample instead, and the args are where that lies.

    It is mmcv's roi_align with channels last, and its mean is torchvision's. ONNX's max differs.
    """
    shape, grid = present(spec, "y").shape, bins.upright(rois, p)
    if p["pool_mode"] == 0:
        return _largest(x, rois, grid, shape)
    return grid.mean(images(rois, len(x)), x.shape).times(x, shape)


def _winners(axis: int) -> Tensor:
    def data(rois: Array, shape: Shape, **p: Any) -> Array:
        x = distinct(opcase.Rng("x"), present(p["spec"], "dx").shape)
        return _largest(x, rois, bins.upright(rois, p), shape)[axis]

    return nhwc(_ARGS, data=data, exact=True)


@opcase.op(
    inputs={"dy": _POOLED, "rois": _ROIS, "arg_x": _winners(1), "arg_y": _winners(2)},
    outputs={"dx": _MAP},
    **_UPRIGHT | gradient_of("roialign_forward"),
    decided_per=["N"],
)
def roi_align_backward(
    dy: Array, rois: Array, arg_x: Array, arg_y: Array, *, spec: opcase.Spec, **p: Any
) -> Array:
    """The gradient of roialign_forward in x. A region whose image does not exist is skipped.

    With pool_mode 0, each dy is spread at its args, unless arg_y is -1. Note that `spatial_scale`
    has another default here. It is the backward of mmcv's roi_align, with channels last.
    """
    shape, C = present(spec, "dx").shape, dy.shape[3]
    exists = np.asarray((rois[:, 0] > -1) & (rois[:, 0] < shape[0]))
    dy, rois = dy[exists], rois[exists]
    p["pooled_height"], p["pooled_width"] = dy.shape[1:3]  # its message has neither
    if p["pool_mode"] == 1:
        return bins.upright(rois, p).mean(images(rois, shape[0]), shape).T.times(dy, shape)
    Y, X = arg_y[exists], arg_x[exists]
    Y = np.where(Y == -1, -2, Y)  # a sample at -1 would still count, and one beyond it does not
    image = images(rois, shape[0])[:, None, None, None]
    samples = clamped_samples(Y, X, image, shape, np.arange(C), C)
    return samples.matrix().T.times(dy[..., None], shape)


_TURNED = Tensor("F[K, 6]", data=bins.regions, exact=[True] + 5 * [False])
_RULES = _NOT_EMPTY, "min(K, C) > 0"
_ROTATED = floats(*_RULES, "min(spatial_scale, sample_ratio) >= 0", **SIZES, spatial_scale=0.5)


@opcase.op(
    inputs={"x": _MAP, "rois": _TURNED}, outputs={"y": _POOLED}, **_ROTATED, decided_per=["K"]
)
def roi_align_rotated_forward(x: Array, rois: Array, *, spec: opcase.Spec, **p: Any) -> Array:
    """The mean of roialign_forward, in regions (image, cx, cy, w, h, radians).

    They turn from y toward x, against the boxes of box_iou_rotated, unless `clockwise` is set.
    It is mmcv's roi_align_rotated with channels last.
    """
    mean = bins.rotated(rois, p).mean(images(rois, len(x)), x.shape)
    return mean.times(x, present(spec, "y").shape)


@opcase.op(
    inputs={"dy": _POOLED, "rois": _TURNED},
    outputs={"dx": _MAP},
    **_ROTATED | gradient_of("roi_align_rotated_forward"),
    decided_per=["N"],
)
def roi_align_rotated_backward(dy: Array, rois: Array, *, spec: opcase.Spec, **p: Any) -> Array:
    """The gradient of roi_align_rotated_forward in x, as in mmcv but with channels last."""
    shape = present(spec, "dx").shape
    return bins.rotated(rois, p).mean(images(rois, shape[0]), shape).T.times(dy, shape)


_OFFSET = "F[K, 2, pooled_height, pooled_width]"
_DEFORMED = {"x": _MAP, "rois": _ROIS, "offset": Tensor(f"{_OFFSET}?", data=bins.offsets)}
_DEFORM = floats(*_RULES, **SIZES)


@opcase.op(inputs=_DEFORMED, outputs={"y": _POOLED}, **_DEFORM, decided_per=["K"])
def deform_roi_pool_forward(
    x: Array, rois: Array, offset: Array | None, *, spec: opcase.Spec, **p: Any
) -> Array:
    """The aligned mean of roialign_forward, with each bin moved by gamma * size * offset (x, y).

    It is mmcv's deform_roi_pool with channels last.
    """
    mean = bins.deformed(rois, offset, p).mean(images(rois, len(x)), x.shape)
    return mean.times(x, present(spec, "y").shape)


def _unclamped(taps: Taps, at: Array) -> Taps:
    low, high = taps.pixels.astype(at.dtype)
    return taps._replace(weights=np.stack([high - at, at - low]))


@opcase.op(
    inputs={"dy": _POOLED, **_DEFORMED},
    outputs={"dx": _MAP, "doffset": f"{_OFFSET} if offset.present"},
    **_DEFORM | gradient_of("deform_roi_pool_forward"),
    decided_per=[],
)
def deform_roi_pool_backward(
    dy: Array, x: Array, rois: Array, offset: Array | None, **p: Any
) -> tuple[Array, Array]:
    """The gradients of deform_roi_pool_forward in x and in the offsets, with channels last.

    As in mmcv, doffset is the true gradient only for samples within the map. Between -1 and 0 it
    extrapolates where the forward is flat, and from the last row or column on it is 0.
    """
    grid, image = bins.deformed(rois, offset, p), images(rois, len(x))
    samples = grid.samples(image, x.shape)
    rows, columns = map(_unclamped, (samples.rows, samples.columns), grid.at.T)
    samples = samples._replace(rows=rows, columns=columns)
    slopes = np.stack(samples.slopes(x, dy.reshape(-1, dy.shape[3])[grid.bins]), 1)
    by_bin = Sparse(grid.bins, np.arange(grid.bins.size), 1 / grid.counts)
    doffset = p["gamma"] * grid.sizes[:, None, None] * by_bin.times(slopes, (*dy.shape[:3], 2))
    return grid.mean(image, x.shape).T.times(dy, x.shape), np.moveaxis(doffset, -1, 1)[:, ::-1]
