"""Signatures and references of the ops on point clouds."""

import math
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Outputs, Shape, dtype_named, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.drawing import between, clear_of_jumps, distinct, gap_to_whole
from opcase_kernels.gathering import Sparse, check_indices, first_largest, picked, ranks, scattered


def _squared_distances(queries: Array, points: Array) -> Any:
    """As [B, query, point]. Differences come first, so that equal points give exactly 0."""
    dx, dy, dz = (queries[:, :, None, axis] - points[:, None, :, axis] for axis in range(3))
    return dx * dx + dy * dy + dz * dz


def _firsts(is_in: Array, most: int) -> tuple[Array, Array]:
    """The first `most` indices along the last axis that are true, and how many are true in all.

    Where too few are, other indices fill the remaining places.
    """
    marks = np.concatenate([np.asarray(is_in), np.zeros((*is_in.shape[:-1], most), bool)], -1)
    return np.argsort(~marks, kind="stable")[..., :most], marks.sum(-1, keepdims=True)


def _in_balls(centres: Array, points: Array, p: dict[str, Any], slack: float = 0.0) -> Array:
    squares, near, far = _squared_distances(centres, points), p["min_radius"], p["max_radius"]
    is_in_shell = (squares >= near**2 * (1 - slack)) & (squares < far**2 * (1 + slack))
    return np.asarray((squares == 0) | is_in_shell)


def _rows(is_in: Array, nsample: int) -> Array:
    found, count = _firsts(is_in, nsample)
    return np.where(np.arange(nsample) < count, found, found[..., :1])


def _off_spheres(
    rng: opcase.Rng, shape: Shape, centres: Array, min_radius: float, max_radius: float, F: str
) -> Array:
    def gaps(points: Array) -> Array:
        radii = np.sqrt(_squared_distances(centres, points))
        return np.asarray(np.minimum(abs(radii - min_radius), abs(radii - max_radius)).min(1))

    return clear_of_jumps(lambda: rng.uniform(-1, 1, shape), gaps, F)


def _is_alone(centres: Array, points: Array, **p: Any) -> Array:
    return np.asarray(~_in_balls(centres, points, p).any(-1, keepdims=True))


def _is_within_rounding(centres: Array, points: Array, F: str, **p: Any) -> Array:
    """In 16 bits, more points of one row can be in doubt than a search would settle."""
    idx = p["out"]["idx"]
    slack = 4 * float(np.spacing(dtype_named(F).type(1)))
    is_listed = np.zeros((*idx.shape[:2], points.shape[1] + 1), bool)
    np.put_along_axis(is_listed, np.clip(idx, -1, points.shape[1]), True, -1)
    is_in = _in_balls(centres, points, p, slack) & is_listed[..., :-1]
    is_in |= _in_balls(centres, points, p, -slack)
    return np.asarray((_rows(is_in, idx.shape[2]) == idx).all(-1) | ~is_in.any(-1))[..., None]


_BALL_RULES = "min(min_radius, max_radius, nsample) >= 0", "min(B, M) > 0"


@opcase.op(
    inputs={"centres": "F[B, M, 3]", "points": Tensor("F[B, N, 3]", data=_off_spheres)},
    outputs={"idx": Tensor("int32[B, M, nsample]", unspecified=_is_alone)},
    accept={"idx": _is_within_rounding},
    **floats(*_BALL_RULES, B=2, M=9, N=37, nsample=6),
    decided_per=["B", "M"],
)
def ball_query(centres: Array, points: Array, **p: Any) -> Array:
    """For each centre, the first points by index at a distance of 0 or in [min_radius, max_radius).

    Spare slots repeat the first. It is mmcv's ball_query, but the row of a centre with no such
    point is unspecified, where mmcv's wrapper has filled in zeros.
    """
    return _rows(_in_balls(centres, points, p), p["nsample"])


def _untied(rng: opcase.Rng, shape: Shape, known: Array, F: str) -> Array:
    def gaps(queries: Array) -> Array:
        nearest = np.sort(_squared_distances(queries, known))[..., :4]
        return np.asarray(np.diff(np.sqrt(nearest)).min(-1, initial=1))

    return clear_of_jumps(lambda: rng.uniform(-1, 1, shape), gaps, F)


@opcase.op(
    inputs={"queries": Tensor("F[B, N, 3]", data=_untied), "known": "F[B, M, 3]"},
    outputs={
        "dist2": Tensor("F[B, N, 3]", unspecified=lambda M: M == 0),
        "idx": Tensor("int32[B, N, 3]", unspecified=lambda M: M == 0),
    },
    **floats("min(B, N) > 0", B=2, N=9, M=13),
    decided_per=["B", "N"],
)
def three_nn_forward(queries: Array, known: Array) -> tuple[Array, Array]:
    """The three smallest squared distances to known points, rising, and those points' indices.

    A missing one has the distance inf and the index 0. mmcv's three_nn takes the square root.
    """
    squares = _squared_distances(queries, known)
    squares = np.concatenate([squares, np.full_like(queries, np.inf)], -1)
    idx = np.argsort(np.asarray(squares), kind="stable")[..., :3]
    return np.take_along_axis(squares, idx, -1), np.where(idx < known.shape[1], idx, 0)


def _interpolation(idx: Array, weight: Array, M: int) -> Sparse:
    B, N, _ = idx.shape
    check_indices("idx", idx, M)
    return Sparse(np.arange(B * N).reshape(B, N, 1), np.arange(B)[:, None, None] * M + idx, weight)


_NEIGHBOURS = {
    "idx": Tensor("int32[B, N, 3]", data=lambda rng, shape, M: rng.integers(0, M, shape)),
    "weight": Tensor("F[B, N, 3]", data=between(0, 1)),
}
_INTERPOLATE = floats("min(B, C, N, M) > 0", B=2)


@opcase.op(inputs={"x": "F[B, C, M]", **_NEIGHBOURS}, outputs={"y": "F[B, C, N]"}, **_INTERPOLATE)
def three_interpolate_forward(x: Array, idx: Array, weight: Array) -> Array:
    """The weighted sum of three points' features, as mmcv's three_interpolate."""
    shape = *idx.shape[:2], x.shape[1]
    return _interpolation(idx, weight, x.shape[2]).times(x.swapaxes(1, 2), shape).swapaxes(1, 2)


@opcase.op(
    inputs={"dy": "F[B, C, N]", **_NEIGHBOURS},
    outputs={"dx": "F[B, C, M]"},
    **_INTERPOLATE,
    **gradient_of("three_interpolate_forward"),
)
def three_interpolate_backward(dy: Array, idx: Array, weight: Array, *, spec: opcase.Spec) -> Array:
    """The gradient of three_interpolate_forward in x. As in mmcv, the weights get none."""
    B, C, M = present(spec, "dx").shape
    return _interpolation(idx, weight, M).T.times(dy.swapaxes(1, 2), (B, M, C)).swapaxes(1, 2)


def _local(points: Array, boxes: Array, *, on_floor: bool) -> tuple[Array, Array]:
    """Each point in the axes of each box, as [..., box, point, 3]; and half the box's size."""
    dx, dy, dz = np.moveaxis(points[..., None, :, :] - boxes[..., None, :3], -1, 0)
    cos, sin, half = np.cos(boxes[..., 6:]), np.sin(boxes[..., 6:]), boxes[..., None, 3:6] / 2
    height = dz - half[..., 2] if on_floor else dz
    return np.stack([dx * cos + dy * sin, dy * cos - dx * sin, height], -1), half


def _is_inside(at: Array, half: Array, slack: float = 0.0) -> Array:
    within_walls = (np.abs(at[..., :2]) < half[..., :2] + slack).all(-1)
    return np.asarray(within_walls & (np.abs(at[..., 2]) <= half[..., 2]))


def _cloud(dims: str, *, on_floor: bool) -> Tensor:
    """Points that are near no face of a box, nor a wall of its cells."""

    def data(rng: opcase.Rng, shape: Shape, boxes: Array, F: str, **p: Any) -> Array:
        def gaps(points: Array) -> Array:
            at, half = _local(points, boxes, on_floor=on_floor)
            cell = 2 * half / [p.get(f"out_{axis}", 1) for axis in "xyz"]
            walls = np.abs(gap_to_whole((at + half) / cell) * cell).min(-1)
            return np.asarray(np.maximum(walls, (np.abs(at) - half).max(-1)).min(-2, initial=1))

        return clear_of_jumps(lambda: rng.uniform(-1, 1, shape), gaps, F)

    return Tensor(f"F[{dims}, 3]", data=data)


_BOXES = between([-1, -1, -1.2, 0.4, 0.4, 0.4, -4], [1, 1, 0.6, 2, 2, 2, 4])
_SIZES = {"B": 2, "N": 67, "T": 5}


@opcase.op(
    inputs={"points": _cloud("B, N", on_floor=False), "boxes": Tensor("F[B, T, 7]", data=_BOXES)},
    outputs={"box": Tensor("int32[B, N]", unspecified=lambda T: T == 0)},
    **floats(**_SIZES),
    decided_per=["B", "N"],
)
def points_in_boxes(points: Array, boxes: Array) -> Array:
    """For each point, the first box (x, y, z, dx, dy, dz, radians) that holds it, or -1.

    The walls have a slack of 1e-5. z is a box's centre, as in OpenPCDet; in mmcv's
    points_in_boxes_part it is the bottom.
    """
    is_inside = _is_inside(*_local(points, boxes, on_floor=False), slack=1e-5)
    first, count = _firsts(is_inside.swapaxes(1, 2), 1)
    return np.where(count > 0, first, -1)[..., 0]


@opcase.op(
    inputs={
        "points": _cloud("B, N", on_floor=True),
        "features": "F[B, N, C]",
        "boxes": Tensor("F[B, T, 7]", data=_BOXES),
    },
    outputs={
        "pooled": Tensor(
            "F[B, T, num_sampled_points, 3 + C]",
            unspecified=lambda expected: expected["empty"][..., None, None],
        ),
        "empty": "int32[B, T]",
    },
    **floats("min(B, N, T, C, num_sampled_points) > 0", **_SIZES, C=4, num_sampled_points=6),
    decided_per=["B", "T"],
)
def roipoint_pool3d(
    points: Array, features: Array, boxes: Array, *, num_sampled_points: int
) -> tuple[Array, Array]:
    """The first points in each box, repeated if they are too few, each followed by its features.

    A box is (x, y, z, dx, dy, dz, radians), with z at its bottom. It is mmcv's RoIPointPool3d, but
    the rows of an empty box are unspecified, where mmcv's wrapper has filled in zeros.
    """
    found, count = _firsts(_is_inside(*_local(points, boxes, on_floor=True)), num_sampled_points)
    chosen = np.take_along_axis(found, np.arange(num_sampled_points) % np.maximum(count, 1), -1)
    rows = np.concatenate([points, features], -1)
    pooled = rows[np.arange(len(rows))[:, None, None], chosen * (count > 0)]
    pooled[count[..., 0] == 0] = 0
    return pooled, (count[..., 0] == 0).astype(np.int64)


def _cell_lists(boxes: Array, points: Array, shape: Shape) -> Array:
    at, half = (np.asarray(each) for each in _local(points, boxes, on_floor=True))
    box, point = np.nonzero(_is_inside(at, half))
    cuts, half = np.array(shape[1:4], at.dtype), half[box, 0]
    with np.errstate(all="ignore"):
        place = np.clip(np.nan_to_num((at[box, point] + half) / (2 * half / cuts)), 0, cuts - 1)
    cells = np.ravel_multi_index((box, *place.astype(np.int64).T), shape[:4])
    lists = np.zeros((math.prod(shape[:4]), shape[4]), np.int64)
    slots = ranks(cells) + 1  # the count comes first
    fits = slots < shape[4]
    lists[cells[fits], slots[fits]] = point[fits]
    lists[:, 0] = np.bincount(cells[fits], minlength=len(lists))
    return lists.reshape(shape)


def _cell_means(lists: Array, count: int) -> Sparse:
    lists = lists.reshape(-1, lists.shape[-1])
    check_indices("lists", lists[:, 0], lists.shape[1])
    cells, slots = np.nonzero(np.arange(lists.shape[1] - 1) < lists[:, :1])
    check_indices("lists", lists[cells, slots + 1], count)
    return Sparse(cells, lists[cells, slots + 1], 1 / lists[cells, 0])


def _cell_winners(lists: Array, features: Array) -> Array:
    cells, points, _ = _cell_means(lists, len(features))
    winners = first_largest(features[points], cells, lists[..., 0].size)
    return picked(points, winners, -1).reshape(*lists.shape[:4], -1)


def _unlisted(expected: Outputs, max_pts_each_voxel: int) -> Array:
    return np.asarray(np.arange(max_pts_each_voxel) > expected["lists"][..., :1])


_CELLS = "[boxes_num, out_x, out_y, out_z, channels]"
_LISTS = "int32[boxes_num, out_x, out_y, out_z, max_pts_each_voxel]"
_CELL_SIZES = {"boxes_num": 5, "pts_num": 131, "channels": 4, "max_pts_each_voxel": 5}
_CELL_SIZES |= {"out_x": 3, "out_y": 2, "out_z": 2}
_AWARE = floats("pool_method in (0, 1)", f"min({', '.join(_CELL_SIZES)}) > 0", **_CELL_SIZES)


@opcase.op(
    inputs={
        "boxes": Tensor("F[boxes_num, 7]", data=_BOXES),
        "points": _cloud("pts_num", on_floor=True),
        "features": Tensor("F[pts_num, channels]", data=distinct),
    },
    outputs={
        "argmax": Tensor(f"int32{_CELLS}", unspecified=lambda pool_method: pool_method == 1),
        "lists": Tensor(_LISTS, unspecified=_unlisted),
        "y": f"F{_CELLS}",
    },
    **_AWARE,
    decided_per=["boxes_num"],
)
def roiaware_pool3d_forward(
    boxes: Array, points: Array, features: Array, *, pool_method: int, spec: opcase.Spec
) -> tuple[Array, ...]:
    """The largest feature of the points in each cell of each box, or with pool_method 1 their mean.

    Boxes are those of roipoint_pool3d. A cell's list is its count and then its first points; later
    ones are dropped. An empty cell gives 0 and the argmax -1. It is mmcv's RoIAwarePool3d.
    """
    lists = _cell_lists(boxes, points, present(spec, "lists").shape)
    shape = present(spec, "y").shape
    if pool_method == 1:
        means = _cell_means(lists, len(points)).times(features, shape)
        return np.zeros(shape, np.int64), lists, means
    argmax = _cell_winners(lists, features)
    return argmax, lists, picked(features, argmax.reshape(-1, shape[4]), 0).reshape(shape)


def _some_lists(rng: opcase.Rng, shape: Shape, pts_num: int) -> Array:
    return _cell_lists(_BOXES(rng, (shape[0], 7)), rng.uniform(-1, 1, (pts_num, 3)), shape)


def _some_winners(rng: opcase.Rng, lists: Array, pts_num: int, channels: int) -> Array:
    return _cell_winners(lists, distinct(rng, (pts_num, channels)))


@opcase.op(
    inputs={
        "lists": Tensor(_LISTS, data=_some_lists),
        "argmax": Tensor(f"int32{_CELLS}", data=_some_winners),
        "dy": f"F{_CELLS}",
    },
    outputs={"dfeatures": "F[pts_num, channels]"},
    **_AWARE,
    **gradient_of("roiaware_pool3d_forward", "y", "features"),
)
def roiaware_pool3d_backward(
    lists: Array, argmax: Array, dy: Array, *, pool_method: int, spec: opcase.Spec
) -> Array:
    """Adds each dy at its argmax, or with pool_method 1 shares it among its list, as mmcv does."""
    shape = present(spec, "dfeatures").shape
    if pool_method == 1:
        return _cell_means(lists, shape[0]).T.times(dy, shape)
    check_indices("argmax", argmax, shape[0], start=-1)
    return scattered(dy, argmax, shape)
