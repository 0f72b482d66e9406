"""Greedy suppression, and boxes for it whose overlaps keep clear of the threshold."""

import math
from collections.abc import Callable

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape
from opcase_kernels.drawing import clear_of_jumps, distinct, margin

# The IoU of boxes that broadcast.
Overlap = Callable[[Array, Array], Array]
# Turns rotated boxes (cx, cy, w, h, angle) into an op's own.
Maker = Callable[[Array], Array]

_BLOCK = 64
# Boxes are drawn in clusters of this many, on a grid so wide that no two clusters touch.
_CLUSTER = 6
_PITCH = 40


def by_score(scores: Array) -> Array:
    if np.isnan(scores).any():
        raise opcase.BadParam("a score is NaN")
    return np.argsort(-np.asarray(scores), kind="stable")


def suppress(boxes: Array, order: Array, overlap: Overlap, threshold: float, most: int) -> Array:
    """The first `most` in `order` whose overlap with no box kept before is over the threshold."""
    kept: list[int] = []
    while order.size and len(kept) < most:
        with np.errstate(all="ignore"):
            beats = np.asarray(overlap(boxes[order[:_BLOCK], None], boxes[order]) > threshold)
        is_alive = np.ones(order.size, bool)
        for at, beaten in enumerate(beats):
            if is_alive[at]:
                kept.append(order[at])
                is_alive &= ~beaten
        order = order[_BLOCK:][is_alive[_BLOCK:]]
    return np.array(kept[:most], np.int64)


def clustered(
    rng: opcase.Rng, count: int, make: Maker, overlap: Overlap, threshold: float, dtype: str
) -> Array:
    clusters = -(-count // _CLUSTER)
    low, high = np.array([14, 14, 7, 7, -4]), np.array([22, 22, 18, 18, 4])
    places = np.zeros((clusters, 1, 5))
    places[:, 0, 0], places[:, 0, 1] = np.divmod(np.arange(clusters), math.isqrt(clusters) + 1)

    def draw() -> Array:
        return make(rng.uniform(low, high, (clusters, _CLUSTER, 5)) + _PITCH * places)

    def gaps(boxes: Array) -> Array:
        iou = overlap(boxes[:, :, None], boxes[:, None])
        counts = np.tri(_CLUSTER, k=-1, dtype=bool) & (iou > 0)
        return np.asarray(np.abs(iou - threshold).min(-1, initial=1, where=counts))

    boxes = clear_of_jumps(draw, gaps, dtype)
    return np.asarray(boxes.reshape(-1, boxes.shape[-1])[rng.permutation(count)])


def confidences(rng: opcase.Rng, shape: Shape, confidence_threshold: float, S: str) -> Array:
    scores = 0.5 + 0.45 * distinct(rng, shape)
    return np.asarray(scores + np.where(scores > confidence_threshold, 1, -1) * margin(S))
