"""Signatures and references of the ops that resample an NHWC map."""

import math
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.bilinear import Samples, clamped_samples, gap_to_edge, zero_padded
from opcase_kernels.common import Array, Shape, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.drawing import clear_of_jumps, distinct
from opcase_kernels.gathering import Sparse, check_indices
from opcase_kernels.polygons import corners
from opcase_kernels.regions import MAP, nhwc

_SIZES = {"N": 2, "H": 5, "W": 7, "C": 3}
_NOT_EMPTY = "min(N, H, W, C) > 0"


def _crop(grid: Array, shape: Shape) -> Sparse:
    N, H, W, _ = shape
    rows = zero_padded((grid[..., 0] + 1) * (H - 1) / 2, H)
    columns = zero_padded((grid[..., 1] + 1) * (W - 1) / 2, W)
    image = np.arange(len(grid)) // (len(grid) // N)
    return Samples(rows, columns, W, image[:, None, None] * H * W).matrix()


_GRID, _CROPS = "F[K, rows, columns, 2]", nhwc("F[K, rows, columns, C]")
_CROP_RULES = _NOT_EMPTY, "min(K, rows, columns) > 0", "K % N == 0"
_CROP = floats(*_CROP_RULES, **_SIZES, K=lambda N: 3 * N, rows=3, columns=4)


@opcase.op(inputs={"x": nhwc(MAP), "grid": _GRID}, outputs={"y": _CROPS}, **_CROP)
def roi_crop_forward(x: Array, grid: Array) -> Array:
    """Bilinear samples at points (y, x), where -1 and 1 are the first and last pixels' centres.

    Each image has K / N grids in turn, and is 0 outside. With channels last and each point's two
    numbers swapped, it is PyTorch's grid_sample with align_corners. MLU-OPS' own baseline is wrong
    for a point at 1 or outside the map.
    """
    return _crop(grid, x.shape).times(x, (*grid.shape[:3], x.shape[3]))


@opcase.op(
    inputs={"dy": _CROPS, "grid": _GRID},
    outputs={"dx": nhwc(MAP)},
    **_CROP,
    **gradient_of("roi_crop_forward"),
)
def roi_crop_backward(dy: Array, grid: Array, *, spec: opcase.Spec) -> Array:
    """The gradient of roi_crop_forward in x. Unlike grid_sample's, it gives the grid none."""
    shape = present(spec, "dx").shape
    return _crop(grid, shape).T.times(dy, shape)


def _on_borders(boxes: Array, steps: Array, pool_size: int) -> tuple[Array, Array]:
    """Y and X, as [N, boxes, side, step], for steps that broadcast to that."""
    along = steps.astype(boxes.dtype) / max(pool_size, 1)
    x1, y1, x2, y2 = np.moveaxis(boxes[..., None, None], 2, 0)
    down, across = np.array([[0, 1, 0, -1], [1, 0, -1, 0]], boxes.dtype)[..., None]
    Y = np.concatenate([y1, y1, y2, y2], 2) + down * (y2 - y1) * along
    return Y, np.concatenate([x1, x1, x2, x2], 2) + across * (x2 - x1) * along


def _border_values(x: Array, boxes: Array, pool_size: int) -> Array:
    """As [N, boxes, side, step, C]."""
    at = _on_borders(boxes, np.arange(pool_size + 1), pool_size)
    image, side = np.arange(len(x))[:, None, None, None], np.arange(4)[:, None]
    return clamped_samples(*at, image, x.shape, side, 4).of(x.reshape(-1, x.shape[3] // 4))


def _boxes(rng: opcase.Rng, shape: Shape, H: int, W: int, pool_size: int, F: str) -> Array:
    def draw() -> Array:
        start = rng.uniform(0, np.array([W, H]) - 1, (*shape[:2], 2))
        return np.concatenate([start, start + rng.uniform(0.5, 4, start.shape)], -1)

    def gaps(boxes: Array) -> Array:
        Y, X = _on_borders(boxes, np.arange(pool_size + 1), pool_size)
        return np.asarray(gap_to_edge(Y, X, H, W).min((2, 3)))

    return clear_of_jumps(draw, gaps, F)


def _is_as_large(x: Array, boxes: Array, pool_size: int, roundoff: float, out: Any) -> Array:
    """Points in the flat rim of the map, or outside it, tie whatever the data is."""
    values, error = _border_values(x, boxes, pool_size), 4 * roundoff * max(x.shape[1:3])
    is_best = values >= values.max(3, keepdims=True) - error * np.abs(x).max()
    is_chosen = np.arange(pool_size + 1)[:, None] == out["argmax"][:, :, :, None]
    return np.asarray((is_best & is_chosen).any(3))


def _steps(rng: opcase.Rng, boxes: Array, spec: opcase.Spec, pool_size: int) -> Array:
    x = distinct(rng, present(spec, "dx").shape)
    return np.asarray(_border_values(x, boxes, pool_size).argmax(3))


_SIDES_MAP, _SIDES = "F[N, H, W, 4 * C]", "[N, H * W, 4, C]"
_BOXES = Tensor("F[N, H * W, 4]", data=_boxes)


@opcase.op(
    inputs={"x": nhwc(_SIDES_MAP, data=distinct), "boxes": _BOXES},
    outputs={"y": nhwc(f"F{_SIDES}"), "argmax": nhwc(f"int32{_SIDES}", accept=_is_as_large)},
    **floats(_NOT_EMPTY, "pool_size >= 0", **_SIZES),
    message="border_align_param",
    decided_per=["N", "H * W"],
)
def border_align_forward(x: Array, boxes: Array, *, pool_size: int) -> tuple[Array, Array]:
    """The largest of pool_size + 1 samples along each side of boxes (x1, y1, x2, y2), and which.

    The top and left sides start at (x1, y1), the bottom and right at (x2, y2), and each reads its
    own quarter of the channels. Samples are those of roialign_forward. It is mmcv's border_align,
    whose output is [N, C, H * W, 4].
    """
    values = _border_values(x, boxes, pool_size)
    return values.max(3), values.argmax(3)


@opcase.op(
    inputs={
        "dy": nhwc(f"F{_SIDES}"),
        "boxes": _BOXES,
        "argmax": nhwc(f"int32{_SIDES}", data=_steps),
    },
    outputs={"dx": nhwc(_SIDES_MAP)},
    **floats(_NOT_EMPTY, "pool_size > 0", **_SIZES),
    message="border_align_param",
    **gradient_of("border_align_forward"),
    decided_per=["N"],
)
def border_align_backward(
    dy: Array, boxes: Array, argmax: Array, *, pool_size: int, spec: opcase.Spec
) -> Array:
    """Spreads each dy at the sample that argmax names. It is mmcv's, in the forward's layout."""
    shape = present(spec, "dx").shape
    check_indices("argmax", argmax, pool_size + 1)
    image, part = np.arange(shape[0])[:, None, None, None], np.arange(shape[3]).reshape(4, -1)
    samples = clamped_samples(*_on_borders(boxes, argmax, pool_size), image, shape, part, shape[3])
    return samples.matrix().T.times(dy[..., None], shape)


def _box_points(boxes: Array, scale: float, points: int) -> tuple[Array, Array]:
    """Y and X, with the points on a last axis."""
    scaled = np.concatenate([boxes[..., :4] * scale, boxes[..., 4:]], -1)
    Y, X = scaled[..., :1], scaled[..., 1:2]
    if points == 1:
        return Y, X
    across, down = np.moveaxis(corners(scaled), -1, 0)
    return np.concatenate([Y, Y + down], -1), np.concatenate([X, X + across], -1)


def _around(boxes: Array, scale: float, points: int) -> Sparse:
    N, H, W, _ = boxes.shape
    image = np.arange(N).reshape(N, 1, 1, 1)
    samples = clamped_samples(*_box_points(boxes, scale, points), image, boxes.shape)
    return samples.matrix(np.arange(N * H * W).reshape(N, H, W, 1))


def _turned(rng: opcase.Rng, shape: Shape, H: int, W: int, spatial_scale: float, **p: Any) -> Array:
    def gaps(boxes: Array) -> Array:
        Y, X = _box_points(boxes, spatial_scale, p["points"])
        return np.asarray(gap_to_edge(Y, X, H, W).min(-1))

    low, high = np.array([[0, 0, 1, 1, -4], [H, W, 5, 5, 4]]) / np.array([*[spatial_scale] * 4, 1])
    return clear_of_jumps(lambda: rng.uniform(low, high, shape), gaps, p["F"])


_TURNED = Tensor("F[N, H, W, 5]", data=_turned)
_FEATURES = floats(_NOT_EMPTY, "points in (1, 5)", "spatial_scale > 0", **_SIZES)


@opcase.op(
    inputs={"x": nhwc(MAP), "boxes": _TURNED},
    outputs={"y": nhwc(MAP)},
    **_FEATURES,
    decided_per=["N", "H", "W"],
)
def rotated_feature_align_forward(
    x: Array, boxes: Array, *, spatial_scale: float, points: int
) -> Array:
    """Each pixel plus the samples at the centre of its box, and with 5 points at its corners too.

    A box is (cy, cx, w, h, radians), with the row first. Samples are those of roialign_forward.
    It is mmcv's rotated_feature_align with channels last.
    """
    return np.asarray(x + _around(boxes, spatial_scale, points).times(x, x.shape))


@opcase.op(
    inputs={"dy": nhwc(MAP), "boxes": _TURNED},
    outputs={"dx": nhwc(MAP)},
    **_FEATURES,
    **gradient_of("rotated_feature_align_forward"),
    decided_per=["N"],
)
def rotated_feature_align_backward(
    dy: Array, boxes: Array, *, spatial_scale: float, points: int
) -> Array:
    """The gradient of rotated_feature_align_forward in x, as in mmcv but with channels last."""
    return np.asarray(dy + _around(boxes, spatial_scale, points).T.times(dy, dy.shape))


def _reassembly(x: Array, mask: Array, p: dict[str, Any]) -> tuple[Sparse, Array]:
    """The matrix from the rows of `_by_group(x)` to y's, and which mask entries are on the map."""
    H, W = x.shape[1:3]
    size, groups, scale = p["kernel_size"], p["group_size"], p["scale_factor"]
    n, i, j, g, a, e = np.indices((*mask.shape[:3], groups, size, size)).reshape(6, *mask.shape)
    row, column = i // scale + a - size // 2, j // scale + e - size // 2
    on_map = (row >= 0) & (row < H) & (column >= 0) & (column < W)
    sources = ((n * H + row) * W + column) * groups + g
    return Sparse(np.flatnonzero(on_map) // size**2, sources[on_map], mask[on_map]), on_map


_LARGE = "F[N, scale_factor * H, scale_factor * W, "
_CARAFE_INPUTS = {"x": nhwc(MAP), "mask": nhwc(_LARGE + "group_size * kernel_size ** 2]")}
_CARAFE: dict[str, Any] = {"message": "carafe_param"} | floats(
    "dimnb == 4 and min(kernel_size, group_size, scale_factor) > 0",
    "kernel_size % 2 == 1 and C % group_size == 0",
    **_SIZES | {"dimnb": 4, "C": lambda group_size: 3 * group_size},
    kernel_size=3,
    group_size=2,
    scale_factor=2,
)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(math.prod(x.shape[:3]) * groups, x.shape[3] // groups)


@opcase.op(inputs=_CARAFE_INPUTS, outputs={"y": nhwc(_LARGE + "C]")}, **_CARAFE)
def carafe_forward(x: Array, mask: Array, **p: Any) -> Array:
    """Upsamples: each output weighs the square of pixels around its source by its own mask.

    `group_size` is the number of groups of channels, and the mask's last axis is [group, row,
    column]. Pixels outside are left out. It is mmcv's carafe with channels last.
    """
    rows = _by_group(x, p["group_size"])
    return _reassembly(x, mask, p)[0].times(rows, (*mask.shape[:3], x.shape[3]))


@opcase.op(
    inputs={**_CARAFE_INPUTS, "dy": nhwc(_LARGE + "C]")},
    outputs={f"d{name}": tensor for name, tensor in _CARAFE_INPUTS.items()},
    **_CARAFE,
    **gradient_of("carafe_forward", "y", "x", "mask"),
)
def carafe_backward(x: Array, mask: Array, dy: Array, **p: Any) -> tuple[Array, Array]:
    """The gradients of carafe_forward, as in mmcv but with channels last."""
    matrix, on_map = _reassembly(x, mask, p)
    dmask = np.zeros_like(mask)
    rows, dy = _by_group(x, p["group_size"]), _by_group(dy, p["group_size"])
    dmask[on_map] = np.einsum("ec,ec->e", dy[matrix.targets], rows[matrix.sources])
    return matrix.T.times(dy, x.shape), dmask
