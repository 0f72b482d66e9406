"""Signatures and references of the ops that gather points into voxels."""

import math
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Outputs, Shape, present
from opcase_kernels.declaring import floats
from opcase_kernels.drawing import clear_of_jumps, distinct, gap_to_whole
from opcase_kernels.gathering import (
    Sparse,
    check_indices,
    first_largest,
    padded,
    past,
    picked,
    ranks,
    scattered,
)


def _listed(dtype: str, *dims: Any) -> Tensor:
    """An output with a row for each voxel, and spare rows."""

    def spare(expected: Outputs) -> Array:
        return past(expected["total"], (len(expected["counts"]), *dims[1:]))

    return Tensor(f"{dtype}[{', '.join(map(str, dims))}]", unspecified=spare)


def _cloud(rng: opcase.Rng, shape: Shape, voxel_size: Array, coors_range: Array, F: str) -> Array:
    low, high = coors_range[:3], coors_range[3:]

    def draw() -> Array:
        points = rng.uniform(low - voxel_size / 2, high + voxel_size / 2, (shape[0], 3))
        return np.hstack([points, rng.uniform(-1, 1, (shape[0], shape[1] - 3))])

    return clear_of_jumps(draw, lambda x: gap_to_whole((x[:, :3] - low) / voxel_size).min(1), F)


def _extent(rng: opcase.Rng, voxel_size: Array) -> Array:
    """Not a whole number of voxels, so that the grid is rounded both ways."""
    low = rng.uniform(-2, 0, 3)
    return np.concatenate([low, low + voxel_size * [3.7, 3.3, 2]])


def _unfilled(expected: Outputs, max_points: int) -> Array:
    return np.asarray(np.arange(max_points) >= expected["counts"][:, None])[..., None]


_HARD_RULES = "ndim == 3", "C >= 3", "N > 0", "min(max_points, max_voxels) >= 0"


@opcase.op(
    inputs={
        "points": Tensor("F[N, C]", data=_cloud),
        "voxel_size": Tensor("F[3]", data=lambda rng: rng.uniform(0.5, 1.5, 3)),
        "coors_range": Tensor("F[6]", data=_extent),
    },
    outputs={
        "voxels": Tensor("F[max_voxels, max_points, C]", unspecified=_unfilled),
        "coors": _listed("int32", "max_voxels", 3),
        "counts": _listed("int32", "max_voxels"),
        "total": Tensor("int32[1]", zeroed=True),
    },
    **floats(*_HARD_RULES, N=67, C=5, max_voxels=30, max_points=3),
    decided_per=[],
)
def voxelization(
    points: Array, voxel_size: Array, coors_range: Array, *, max_points: int, max_voxels: int
) -> tuple[Array, ...]:
    """The first `max_voxels` voxels that points (x, y, z, ...) fall in, each with its first points.

    The grid starts at the range's first three numbers, and its size is the range over the voxel's,
    rounded. coors are (z, y, x). It is mmcv's deterministic hard voxelization, but the slots past a
    count are unspecified, where mmcv's wrapper has filled in zeros.
    """
    grid = np.asarray(np.floor((coors_range[3:] - coors_range[:3]) / voxel_size + 0.5))
    places = np.asarray(np.floor((points[:, :3] - coors_range[:3]) / voxel_size))
    if not (np.isfinite(places).all() and np.isfinite(grid).all() and (voxel_size > 0).all()):
        raise opcase.BadParam("coordinates must be finite, and voxel_size positive")
    inside = np.flatnonzero(((places >= 0) & (places < grid)).all(1) & (max_points > 0))
    occupied = places[inside].astype(np.int64)
    coors, firsts, owners = np.unique(occupied, return_index=True, return_inverse=True, axis=0)
    # Voxels are numbered in the order of their first points.
    order = np.argsort(firsts)
    voxel, slot = np.argsort(order)[owners.ravel()], ranks(owners.ravel())
    fits = (voxel < max_voxels) & (slot < max_points)
    coors = coors[order[:max_voxels], ::-1]
    voxels = np.zeros_like(points, shape=(max_voxels, max_points, points.shape[1]))
    voxels[voxel[fits], slot[fits]] = points[inside[fits]]
    counts = np.bincount(voxel[fits], minlength=max_voxels)
    return voxels, padded(coors, max_voxels), counts, np.array([len(coors)])


def _coordinates(rng: opcase.Rng, N: int, V: int) -> Array:
    """Of at most V voxels, with a few points in each. One in ten has a negative coordinate."""
    sites = rng.integers(0, 4 + math.isqrt(N), (min(V, N // 3 + 1), 3))
    coords = sites[rng.integers(0, len(sites), N)] if V else np.full((N, 3), -1)
    return np.where(rng.uniform(0, 30, (N, 3)) < 1, -1, coords)


def _voxels_of(coords: Array) -> tuple[Array, Array]:
    """The distinct rows, and each point's among those or -1."""
    is_kept, owners = (coords >= 0).all(1), np.full(len(coords), -1)
    sites, inverse = np.unique(coords[is_kept], return_inverse=True, axis=0)
    owners[is_kept] = inverse.ravel()
    return sites, owners


def _largest(feats: Array, owners: Array, V: int) -> Array:
    is_kept = owners >= 0
    return picked(feats[is_kept], first_largest(feats[is_kept], owners[is_kept], V), 0)


def _counts(owners: Array, V: int) -> Array:
    return np.bincount(owners[owners >= 0], minlength=V)


_DYNAMIC = {"N": 37, "V": lambda N: N, "reduce_type": "REDUCE_MODE_MAX"}


@opcase.op(
    inputs={
        "feats": Tensor("F[N, C]", data=distinct),
        "coords": Tensor("int32[N, 3]", data=_coordinates, scratch=True),
    },
    outputs={
        "voxel_feats": _listed("F", "V", "C"),
        "voxel_coords": _listed("int32", "V", 3),
        "owners": "int32[N]",
        "counts": _listed("int32", "V"),
        "total": Tensor("int32[1]", zeroed=True),
    },
    **floats("V <= N", "reduce_type != 'REDUCE_MODE_SUM'", **_DYNAMIC),
)
def dynamic_point_to_voxel_forward(
    feats: Array, coords: Array, *, reduce_type: str, spec: opcase.Spec
) -> tuple[Array, ...]:
    """The largest or the mean feature of the points that have the same coordinates.

    Voxels come in rising order of those. A point with a negative one is dropped, and its owner is
    -1. It is mmcv's DynamicScatter without the sum, and with a capacity V that the case chooses.
    """
    sites, owners = _voxels_of(coords)
    shape = present(spec, "voxel_feats").shape
    voxel_coords, counts = padded(sites, shape[0]), _counts(owners, shape[0])
    if reduce_type == "REDUCE_MODE_MAX":
        reduced = _largest(feats, owners, shape[0])
    else:
        sums = Sparse(owners[owners >= 0], np.flatnonzero(owners >= 0), 1).times(feats, shape)
        reduced = sums / np.maximum(counts, 1)[:, None].astype(feats.dtype)
    return reduced, voxel_coords, owners, counts, np.array([len(sites)])


@opcase.op(
    inputs={
        "dvoxel": "F[V, C]",
        "feats": Tensor("F[N, C]", data=distinct, exact=True),
        "voxel_feats": Tensor("F[V, C]", data=_largest, exact=True),
        "owners": Tensor("int32[N]", data=lambda rng, N, V: _voxels_of(_coordinates(rng, N, V))[1]),
        "counts": Tensor("int32[V]", data=_counts),
        "total": Tensor("int32[1]", data=lambda owners: owners.max(initial=-1) + 1),
    },
    outputs={"dfeats": "F[N, C]"},
    **floats("V <= N", "reduce_type == 'REDUCE_MODE_MAX'", **_DYNAMIC),
)
def dynamic_point_to_voxel_backward(
    dvoxel: Array, feats: Array, voxel_feats: Array, owners: Array, counts: Array, total: Array
) -> Array:
    """Gives each dvoxel to the first of the voxel's points whose feature equals the voxel's.

    There must be one. It is the backward of mmcv's DynamicScatter for the maximum alone.
    """
    check_indices("total", total, len(dvoxel) + 1)
    check_indices("owners", owners, total[0], start=-1)
    kept = np.flatnonzero(owners >= 0)
    matches = np.where(feats[kept] == voxel_feats[owners[kept]], 1, np.nan)
    points = picked(kept, first_largest(matches, owners[kept], total[0]), -1)
    if (points < 0).any():
        raise opcase.BadParam("voxel_feats holds a value that none of its voxel's points has")
    return scattered(dvoxel[: total[0]], points, feats.shape)


_GRID = {"num_voxel_x": 4, "num_voxel_y": 3, "num_voxel_z": 2}
_POOLING = {"batch_size": 2, "num_points": 37, "num_channels": 5, **_GRID}


def _is_outside(xyz: Array, **p: Any) -> Array:
    return np.asarray(((xyz < 0) | (xyz >= [p[size] for size in _GRID])).any(-1, keepdims=True))


def _in_and_around(rng: opcase.Rng, shape: Shape, **p: Any) -> Array:
    return np.floor(rng.uniform(-0.3, np.array([p[size] for size in _GRID]) + 0.3, shape))


@opcase.op(
    inputs={
        "xyz": Tensor("int32[batch_size, num_points, 3]", data=_in_and_around),
        "features": "F[batch_size, num_points, num_channels]",
    },
    outputs={
        "y": "F[batch_size, num_voxel_y, num_voxel_x, num_channels]",
        "pos_memo": Tensor("int32[batch_size, num_points, 3]", unspecified=_is_outside),
    },
    **floats(f"min({', '.join(_POOLING)}) > 0", **_POOLING),
)
def voxel_pooling_forward(xyz: Array, features: Array, **p: Any) -> tuple[Array, Array]:
    """The sum of the features in each column of voxels, and each point's (batch, y, x).

    A point outside the grid is dropped, and its row is unspecified. It is BEVDepth's voxel pooling;
    mmcv and torchvision have no such kernel.
    """
    kept = ~_is_outside(xyz, **p)[..., 0]
    memo = np.stack([np.indices(xyz.shape[:2])[0], xyz[..., 1], xyz[..., 0]], -1)
    shape = len(xyz), p["num_voxel_y"], p["num_voxel_x"], features.shape[2]
    columns = Sparse(np.ravel_multi_index(tuple(memo[kept].T), shape[:3]), np.flatnonzero(kept), 1)
    return columns.times(features, shape), np.where(kept[..., None], memo, -1)
