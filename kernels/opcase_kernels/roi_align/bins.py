"""Where the samples of a region's bins lie, and regions whose samples keep clear of the jumps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import opcase
from opcase_kernels.bilinear import Samples, clamped_samples, gap_to_edge
from opcase_kernels.common import Array, Shape
from opcase_kernels.drawing import clear_of_jumps, gap_to_whole
from opcase_kernels.gathering import Sparse, ragged
from opcase_kernels.regions import LONGEST

# A call's parameters, by name.
Params = Mapping[str, Any]


class Grid(NamedTuple):
    """The samples of all bins, bin by bin and row by row. Pairs are (Y, X)."""

    # For each sample: its region, its bin among all, its place, and its bin's number of samples.
    regions: Array
    bins: Array
    at: Array
    counts: Array
    # For each region: its size, and that of its bins.
    sizes: Array
    bin_sizes: Array

    def samples(self, images: Array, shape: Shape) -> Samples:
        return clamped_samples(self.at[:, 0], self.at[:, 1], images[self.regions], shape)

    def mean(self, images: Array, shape: Shape) -> Sparse:
        return self.samples(images, shape).matrix(self.bins, 1 / self.counts)


def _from_corner(sizes: Array, single: Array, ratio: int, p: Params) -> Grid:
    """`single` has the sizes as float32 gives them, since that decides how many samples fit."""
    pooled = p["pooled_height"], p["pooled_width"]
    if not np.isfinite(single).all():
        raise opcase.BadParam("rois must be finite")
    per_bin = np.maximum(np.ceil(single / np.array(pooled, np.float32)), 0).astype(np.int64)
    if ratio > 0:
        per_bin[:] = ratio
    bins, places = ragged(np.repeat(per_bin.prod(1), pooled[0] * pooled[1]))
    regions, cell = np.divmod(bins, pooled[0] * pooled[1])
    own, bin_sizes = per_bin[regions], sizes / np.array(pooled, sizes.dtype)
    within = (np.stack(np.divmod(places, own[:, 1]), 1) + 0.5) / own
    at = bin_sizes[regions] * (np.stack(np.divmod(cell, pooled[1]), 1) + within).astype(sizes.dtype)
    return Grid(regions, bins, at, own.prod(1).astype(sizes.dtype), sizes, bin_sizes)


def upright(rois: Array, p: Params) -> Grid:
    aligned = p.get("aligned", True)

    def corner_and_size(boxes: Array) -> tuple[Array, Array]:
        ends = boxes[:, [2, 1, 4, 3]] * p["spatial_scale"] - 0.5 * aligned
        sizes = ends[:, 2:] - ends[:, :2]
        return ends[:, :2], sizes if aligned else np.maximum(sizes, 1)

    corners, sizes = corner_and_size(rois)
    _, single = corner_and_size(np.asarray(rois, np.float32))
    grid = _from_corner(sizes, single, p["sampling_ratio"], p)
    return grid._replace(at=corners[grid.regions] + grid.at)


def rotated(rois: Array, p: Params) -> Grid:
    scale, least = p["spatial_scale"], 0 if p["aligned"] else 1
    if p["aligned"] and (rois[:, 3:5] < 0).any():
        raise opcase.BadParam("rois has a negative size")
    sizes = np.maximum(rois[:, [4, 3]] * scale, least)
    single = np.maximum(np.asarray(rois[:, [4, 3]], np.float32) * scale, least)
    grid = _from_corner(sizes, single, p["sample_ratio"], p)
    v, u = (grid.at - sizes[grid.regions] / 2).T
    angle = -rois[:, 5] if p["clockwise"] else rois[:, 5]
    cos, sin = np.cos(angle)[grid.regions], np.sin(angle)[grid.regions]
    centres = (rois[:, [2, 1]] * scale - 0.5 * p["aligned"])[grid.regions]
    return grid._replace(at=centres + np.stack([v * cos - u * sin, u * cos + v * sin], 1))


def deformed(rois: Array, offset: Array | None, p: Params) -> Grid:
    grid = upright(rois, p)
    if offset is None:
        return grid
    shifts = np.moveaxis(offset[:, ::-1], 1, -1).reshape(-1, 2)[grid.bins]
    return grid._replace(at=grid.at + p["gamma"] * grid.sizes[grid.regions] * shifts)


def regions(rng: opcase.Rng, shape: Shape, N: int, H: int, W: int, **p: Any) -> Array:
    """Some are under a pixel, and some hang over the map's far edges."""
    K, width = shape
    is_rotated = width == 6

    def draw() -> Array:
        start, size = rng.uniform(0, np.array([W, H]), (2, K, 2))
        size = 0.3 + rng.uniform(0, 1, (K, 2)) * np.minimum(size, LONGEST)
        boxes = np.hstack([start, size if is_rotated else start + size]) / (p["spatial_scale"] or 1)
        return np.hstack([rng.integers(0, N, (K, 1)), boxes, rng.uniform(-4, 4, (K, width - 5))])

    def gaps(rois: Array) -> Array:
        grid = rotated(rois, p) if is_rotated else upright(rois, p)
        found = np.where(grid.sizes == 1, 1, gap_to_whole(grid.bin_sizes)).min(1)
        np.minimum.at(found, grid.regions, gap_to_edge(grid.at[:, 0], grid.at[:, 1], H, W))
        return np.asarray(found)

    return clear_of_jumps(draw, gaps, p["F"])


def offsets(rng: opcase.Rng, shape: Shape, rois: Array, **p: Any) -> Array:
    def gaps(offset: Array) -> Array:
        grid, found = deformed(rois, offset, p), np.ones(offset[:, 0].size)
        np.minimum.at(found, grid.bins, gap_to_whole(grid.at).min(1))
        return found.reshape(shape[0], 1, *shape[2:])

    return clear_of_jumps(lambda: rng.uniform(-2, 2, shape), gaps, p["F"])
