"""Signatures and references of the ops that pool regions by whole pixels.

Bin edges are computed in float32, one rounding at a time, as MLU-OPS defines them.
"""

import math
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Shape, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.drawing import distinct
from opcase_kernels.gathering import Sparse, check_indices, first_largest, picked, ragged, scattered
from opcase_kernels.regions import LONGEST, MAP, POOLED, SIZES, images, nhwc


def _rounded(values: Array) -> Array:
    """With halves away from zero."""
    if not np.isfinite(values).all():
        raise opcase.BadParam("rois must be finite")
    return np.asarray(np.trunc(values + np.copysign(0.5, values, dtype=np.float64)), np.float32)


def _pixels(low: Array, high: Array, like: Shape) -> tuple[Array, Array, Array]:
    """From each region's edges [K, bins, (Y, X)]: the bin and pixel of every pair, and its area."""
    low, high = (np.clip(edges, 0, like[1:3]).astype(np.int64) for edges in (low, high))
    first, extent = low.reshape(-1, 2), np.maximum(high - low, 0).reshape(-1, 2)
    bins, places = ragged(extent.prod(1))
    down, across = np.divmod(places, extent[bins, 1])
    return bins, (first[bins, 0] + down) * like[2] + first[bins, 1] + across, extent.prod(1)[bins]


def _steps(size: Array, pooled: Shape) -> tuple[Array, Array]:
    """How far each bin's two ends are from its region's start."""
    cells = np.indices(pooled, np.float32).reshape(2, -1).T
    bin_size = (size / np.array(pooled, np.float32))[:, None]
    return cells * bin_size, (cells + 1) * bin_size


def _largest(x: Array, rois: Array, shape: Shape, scale: float) -> tuple[Array, Array]:
    ends = _rounded(np.asarray(rois, np.float32)[:, [2, 1, 4, 3]] * np.float32(scale))
    low, high = _steps(np.maximum(ends[:, 2:] - ends[:, :2] + 1, 1), shape[1:3])
    start = ends[:, None, :2]
    bins, pixels, _ = _pixels(start + np.floor(low), start + np.ceil(high), x.shape)
    image = images(rois, len(x))[bins // (shape[1] * shape[2])]
    values = x[image, pixels // x.shape[2], pixels % x.shape[2]]
    winners = first_largest(values, bins, math.prod(shape[:3]))
    return picked(values, winners, 0).reshape(shape), picked(pixels, winners, -1).reshape(shape)


def _rois(rng: opcase.Rng, K: int, N: int, H: int, W: int, spatial_scale: float, **p: Any) -> Array:
    """No end is near a half where it is rounded. Some hang over the far edges, with empty bins."""
    unit = 1 if "output_dim" in p else spatial_scale  # psroipool rounds before it scales
    reach = 0.8 * unit / spatial_scale
    start = np.floor(rng.uniform(0, reach * np.array([W, H]), (K, 2)))
    size = np.ceil(rng.uniform(0, reach * np.minimum([W, H], LONGEST), (K, 2)))
    ends = np.hstack([start, start + size])
    ends = np.abs(ends + rng.uniform(-0.35, 0.35, (K, 4))) / unit
    return np.hstack([rng.integers(0, N, (K, 1)), ends])


_ROIS = Tensor("F[K, 5]", data=_rois, exact=True)
_EXACT: dict[str, Any] = {"exact": {"spatial_scale": True}}
_RULE = "min(N, H, W, pooled_height, pooled_width, spatial_scale) > 0"
_MAX = floats(_RULE, **SIZES) | _EXACT
_POOLED, _ARGMAX = nhwc(f"F{POOLED}"), f"int32{POOLED}"


@opcase.op(
    inputs={"x": nhwc(MAP, data=distinct), "rois": _ROIS},
    outputs={"y": _POOLED, "argmax": nhwc(_ARGMAX)},
    **_MAX,
    decided_per=["K", "pooled_height", "pooled_width", "C"],
)
def roi_pooling_forward(x: Array, rois: Array, *, spatial_scale: float, spec: opcase.Spec) -> Any:
    """The largest pixel in each bin of regions (image, x1, y1, x2, y2), and its row * W + column.

    Corners are scaled, then rounded, and are inclusive. A bin runs from the floor of its start to
    the ceiling of its end, in float32. An empty one gives 0 and -1. With channels last it is
    torchvision's roi_pool and ONNX's MaxRoiPool; mmcv's roi_pool does not round.
    """
    return _largest(x, rois, present(spec, "y").shape, spatial_scale)


def _argmax(rng: opcase.Rng, rois: Array, shape: Shape, spec: opcase.Spec, **p: Any) -> Array:
    return _largest(distinct(rng, present(spec, "dx").shape), rois, shape, p["spatial_scale"])[1]


@opcase.op(
    inputs={"dy": _POOLED, "rois": _ROIS, "argmax": nhwc(_ARGMAX, data=_argmax)},
    outputs={"dx": nhwc(MAP)},
    **_MAX,
    **gradient_of("roi_pooling_forward"),
)
def roi_pooling_backward(dy: Array, rois: Array, argmax: Array, *, spec: opcase.Spec) -> Array:
    """Adds each dy at its argmax, unless that is -1: torchvision's backward, with channels last."""
    N, H, W, _ = shape = present(spec, "dx").shape
    check_indices("argmax", argmax, H * W, start=-1)
    first = images(rois, N)[:, None, None, None] * H * W
    return scattered(dy, np.where(argmax < 0, -1, first + argmax), shape)


def _mapping(shape: Shape) -> Array:
    _, p, q, d = np.indices(shape)
    return np.asarray((d * shape[1] + p) * shape[2] + q)


def _bin_means(rois: Array, mapping: Array, like: Shape, scale: float) -> Sparse:
    """From the elements of the map to those of the result."""
    (N, H, W, C), (_, G, _, D) = like, mapping.shape
    ends = _rounded(np.asarray(rois, np.float32)[:, [2, 1, 4, 3]])
    start, end = ends[:, :2] * np.float32(scale), (ends[:, 2:] + 1) * np.float32(scale)
    low, high = _steps(np.maximum(end - start, np.float32(0.1)), (G, G))
    low, high = np.floor(low + start[:, None]), np.ceil(high + start[:, None])
    bins, pixels, areas = _pixels(low, high, like)
    pixels += images(rois, N)[bins // (G * G)] * H * W
    sources = pixels[:, None] * C + mapping.reshape(-1, D)[bins]
    return Sparse(bins[:, None] * D + np.arange(D), sources, 1 / areas[:, None])


def _side(pooled_height: int) -> int:
    return pooled_height


_GROUPS = "[K, pooled_height, pooled_width, output_dim]"
_GROUPED_MAP = nhwc("F[N, H, W, output_dim * pooled_height * pooled_width]")
_GROUPED, _MAPPING = nhwc(f"F{_GROUPS}"), f"int32{_GROUPS}"
_RULES = _RULE, "pooled_height == pooled_width", "output_dim > 0"
_SIZES = {"N": 2, "H": 11, "W": 13, "K": 7, "output_dim": 2, "pooled_height": 3}
_SQUARE = _SIZES | {"pooled_width": _side}


@opcase.op(
    inputs={"x": _GROUPED_MAP, "rois": _ROIS},
    outputs={"y": _GROUPED, "mapping": nhwc(_MAPPING)},
    **floats(*_RULES, "group_size == pooled_height", "K > 0", **_SQUARE, group_size=_side),
    **_EXACT,
)
def psroipool_forward(x: Array, rois: Array, *, spatial_scale: float, spec: opcase.Spec) -> Any:
    """R-FCN's pooling: the mean over bin (p, q) of channel mapping = (d * G + p) * G + q.

    Corners are rounded, then scaled, and the far one is inclusive. torchvision's ps_roi_pool rounds
    after scaling and adds nothing. Bin edges are computed in float32, and an empty bin gives 0.
    """
    mapping = _mapping(present(spec, "y").shape)
    means = _bin_means(rois, mapping, x.shape, spatial_scale)
    return means.times(x[..., None], mapping.shape), mapping


@opcase.op(
    inputs={"dy": _GROUPED, "mapping": nhwc(_MAPPING, data=_mapping), "rois": _ROIS},
    outputs={"dx": _GROUPED_MAP},
    **floats(*_RULES, **_SQUARE) | _EXACT,
    **gradient_of("psroipool_forward"),
)
def psroipool_backward(
    dy: Array, mapping: Array, rois: Array, *, spatial_scale: float, spec: opcase.Spec
) -> Array:
    """Shares each dy among its bin's pixels, in the channel that `mapping` names.

    Its bins are those of psroipool_forward, and so not torchvision's.
    """
    shape = present(spec, "dx").shape
    check_indices("mapping", mapping, shape[3])
    return _bin_means(rois, mapping, shape, spatial_scale).T.times(dy[..., None], shape)
