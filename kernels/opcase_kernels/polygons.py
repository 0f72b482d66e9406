"""The overlap of boxes: upright, rotated, and polygons of any shape."""

from typing import Any

import numpy as np

from opcase_kernels.common import Array

# An overlap of under this many roundings of its terms is what remains of their cancelling.
_NOISE = 16


def upright_areas(a: Array, b: Array, offset: float) -> tuple[Array, Array, Array]:
    """For boxes (x1, y1, x2, y2) that broadcast: the shared area, that of a and that of b."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + offset
    first, second = ((box[..., 2:] - box[..., :2] + offset).prod(-1) for box in (a, b))
    return np.maximum(sides, 0).prod(-1), first, second


def corners(boxes: Array) -> Array:
    """Those of boxes (cx, cy, w, h, angle), as [..., 4, 2] and relative to the centre."""
    u = boxes[..., 2:3] * np.array([-0.5, 0.5, 0.5, -0.5], boxes.dtype)
    v = boxes[..., 3:4] * np.array([-0.5, -0.5, 0.5, 0.5], boxes.dtype)
    cos, sin = np.cos(boxes[..., 4:5]), np.sin(boxes[..., 4:5])
    return np.stack([u * cos - v * sin, u * sin + v * cos], -1)


def rotated_iou(a: Array, b: Array, *, over_first: bool = False) -> Array:
    """For boxes (cx, cy, w, h, angle) that broadcast. It is 0 if either has next to no area."""
    shared = shared_area(corners(a), corners(b) + (b[..., None, :2] - a[..., None, :2]))
    first, second = a[..., 2] * a[..., 3], b[..., 2] * b[..., 3]
    is_empty = (first < 1e-14) | (second < 1e-14)
    whole = first if over_first else first + second - shared
    return np.where(is_empty, 0, shared / np.where(is_empty, 1, whole))


def signed_area(polygon: Array) -> Any:
    x, y = np.moveaxis(polygon - polygon[..., :1, :], -1, 0)
    return (x * np.roll(y, -1, -1) - y * np.roll(x, -1, -1)).sum(-1) / 2


def shared_area(a: Array, b: Array) -> Any:
    """For polygons [..., vertices, 2] that broadcast. They need not be convex."""
    are_near = ~((a.min(-2) >= b.max(-2)) | (b.min(-2) >= a.max(-2))).any(-1)
    turns = np.where(signed_area(a) < 0, -1, 1) * np.where(signed_area(b) < 0, -1, 1)
    a, b = (np.broadcast_to(p, are_near.shape + p.shape[-2:], subok=True)[are_near] for p in (a, b))
    terms = _areas_between_edges(a - a[:, :1], b - a[:, :1])
    total = terms.sum((1, 2))
    noise = _NOISE * np.finfo(a.dtype).eps * np.abs(terms).sum((1, 2))
    areas = np.zeros_like(total, shape=are_near.shape)
    areas[are_near] = np.where(np.abs(total) <= noise, 0, total / -2)
    return areas * turns.astype(areas.dtype)


def _areas_between_edges(a: Array, b: Array) -> Any:
    """For each edge of a and each of b, signed by their directions. They sum to -2 overlaps.

    A polygon is the signed sum of the regions below its edges. Two such regions share what is
    below the lower edge, (y + y' - |y - y'|) / 2, and y + y' cancels around closed outlines.
    No vertex is ever classified, so edges that nearly coincide cost no accuracy.
    """
    edges = (a[:, :, None], np.roll(a, -1, 1)[:, :, None]), (b[:, None], np.roll(b, -1, 1)[:, None])
    left = np.maximum(*(np.minimum(start[..., 0], end[..., 0]) for start, end in edges))
    right = np.minimum(*(np.maximum(start[..., 0], end[..., 0]) for start, end in edges))
    heights, sign = [], 1
    for start, end in edges:
        run, rise = np.moveaxis(end - start, -1, 0)
        along = (np.stack([left, right]) - start[..., 0]) / np.where(run == 0, 1, run)
        heights.append(start[..., 1] + rise * np.clip(along, 0, 1))
        sign = sign * np.sign(run)
    near, far = heights[0] - heights[1]
    span = np.abs(near) + np.abs(far)
    crossed = (near * near + far * far) / np.where(span == 0, 1, span)
    return sign * np.maximum(right - left, 0) * np.where(near * far < 0, crossed, span) / 2
