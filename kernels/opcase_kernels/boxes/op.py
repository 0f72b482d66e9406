"""Signatures and references of box overlaps, priors and YOLO's decoding."""

from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Shape
from opcase_kernels.declaring import floats
from opcase_kernels.drawing import between, clear_of_jumps
from opcase_kernels.polygons import rotated_iou, upright_areas

_EPSILON = 1e-8


def _upright(rng: opcase.Rng, shape: Shape) -> Array:
    corner = rng.uniform(0, 12, (shape[0], 2))
    return np.hstack([corner, corner + rng.uniform(2, 16, corner.shape)])


def _pairs(width: int, data: Any, aligned_dims: str, *rules: str) -> dict[str, Any]:
    sizes = {"M": 9, "N": lambda M, aligned: M if aligned else 7}
    return floats("mode in (0, 1)", "M == N or not aligned", *rules, **sizes) | {
        "inputs": {"a": f"F[M, {width}]", "b": f"F[N, {width}]"},
        "data": {"a": data, "b": data},
        "outputs": {"iou": "F[*pairs]"},
        "derived": {"pairs": f"(M, N) if not aligned else {aligned_dims}"},
    }


@opcase.op(**_pairs(4, _upright, "(M,) if M else (0, 1)", "offset in (0, 1)"))
def bbox_overlaps(a: Array, b: Array, *, mode: int, aligned: bool, offset: int) -> Array:
    """The area that boxes (x1, y1, x2, y2) share, over their union, or with mode 1 over that of a.

    Each a meets each b, or if `aligned` the one in its row. `offset` is added to every side and is
    the least denominator, so with 0 a reversed box can give NaN. It is mmcv's bbox_overlaps, and
    with mode 0 and offset 0 torchvision's box_iou.
    """
    shared, first, second = upright_areas(a if aligned else a[:, None], b, offset)
    with np.errstate(all="ignore"):
        iou: Array = shared / np.maximum(first if mode else first + second - shared, offset)
    return iou.reshape(0, 1) if aligned and not a.size else iou


@opcase.op(**_pairs(5, between([0, 0, 3, 3, -4], [9, 9, 14, 14, 4]), "(M,)"))
def box_iou_rotated(a: Array, b: Array, *, mode: int, aligned: bool) -> Array:
    """As bbox_overlaps, for boxes (cx, cy, w, h, radians) that turn from x toward y.

    It is 0 if either area is under 1e-14. It is mmcv's box_iou_rotated in its default direction,
    but exact where edges nearly coincide, which kernels that take a hull in float32 are not.
    """
    return rotated_iou(a if aligned else a[:, None], b, over_first=bool(mode))


def _vertices(rng: opcase.Rng, shape: Shape) -> Array:
    """Each is in a wedge of its own, and none is near the x axis."""
    wedge = np.argsort(rng.uniform(0, 1, shape[:-1]))
    x = (wedge % 12 + rng.uniform(0.2, 0.8, wedge.shape)) / 6.5 - 12 / 13
    on_circle = np.stack([x, np.sqrt(1 - x * x) * np.where(wedge < 12, 1, -1)], -1)
    return np.asarray(on_circle * rng.uniform(0.5, 3, (*wedge.shape, 1)))


def _valid(rng: opcase.Rng, shape: Shape) -> Array:
    return np.asarray(np.argsort(rng.uniform(0, 1, shape)) < rng.integers(0, 9, (*shape[:2], 1)))


def _precedes(p: Array, q: Array) -> Array:
    """Whether p comes before q, anticlockwise from the x axis. Angles compare by cos |cos|."""
    (px, py), (qx, qy) = np.moveaxis(p, -1, 0), np.moveaxis(q, -1, 0)
    own, other = (x * np.abs(x) / (x * x + y * y + _EPSILON) for x, y in ((px, py), (qx, qy)))
    first_above = (py > 0) & ((qy < 0) | (qy > 0) & (own - other > _EPSILON))
    first_below = (py < 0) & (qy < 0) & (own - other < _EPSILON)
    are_apart = (np.abs(p - q) >= _EPSILON).any(-1)
    return np.asarray(are_apart & (first_above | first_below))


@opcase.op(
    inputs={
        "vertices": Tensor("F[B, N, 24, 2]", data=_vertices),
        "mask": Tensor("bool[B, N, 24]", data=_valid),
        "count": Tensor("int32[B, N]", data=lambda mask: mask.sum(-1)),
    },
    outputs={"order": "int32[B, N, 9]"},
    **floats(),
    decided_per=["B", "N"],
)
def diff_iou_rotated_sort_vertices_forward(vertices: Array, mask: Array, count: Array) -> Array:
    """The `count` masked vertices anticlockwise from the x axis, the first again, then padding.

    The padding is the first unmasked index from 8 on, and is all there is for under 3 vertices.
    A vertex with y = 0 is never found, and a slot that finds none holds 0. Eight vertices that are
    four twice over count as four. It is the sorting kernel behind mmcv's diff_iou_rotated_2d.
    """
    if (count != mask.sum(-1)).any() or (count > 8).any():
        raise opcase.BadParam("count must be the number of masked vertices, and at most 8")
    # The masked vertices come first, in their own order.
    indices = np.argsort(~mask, kind="stable")[..., :8]
    points = np.take_along_axis(np.asarray(vertices), indices[..., None], 2)
    order = np.zeros((*count.shape, 9), np.int64)
    may_follow = is_valid = np.arange(8) < count[..., None]
    for slot in range(8):
        best = np.broadcast_to(np.array([1, -_EPSILON], points.dtype), (*count.shape, 2))
        for at in range(8):
            wins = may_follow[..., at] & _precedes(points[:, :, at], best)
            best = np.where(wins[..., None], points[:, :, at], best)
            order[wins, slot] = indices[wins, at]
        last = np.take_along_axis(np.asarray(vertices), order[..., slot, None, None], 2)
        may_follow = is_valid & _precedes(last, points)
    repeats = (order[..., :4, None] == order[..., None, 4:8]).sum((-1, -2))
    end = np.where((count == 8) & (repeats == 4), 4, count)[..., None]
    order = np.where(np.arange(9) == end, order[..., :1], order)
    pad = 8 + np.argmin(mask[..., 8:], -1)[..., None]
    return np.where((np.arange(9) > end) | (end < 3), pad, order)


_PRIOR_RULES = "large in (0, S)", "min(S, R, step_h, step_w, im_height, im_width) > 0"
_CELLS = {"height": 5, "width": 7, "step_h": 50.0, "step_w": 40.0}


@opcase.op(
    inputs={
        "min_sizes": Tensor("F[S]", data=between(8, 40)),
        "ratios": Tensor("F[R]", data=lambda R: (np.arange(R) + 1) / (R // 2 + 1), exact=True),
        "variances": Tensor("F[4]", data=between(0.1, 0.3)),
        "max_sizes": Tensor("F[large]", data=between(40, 90)),
    },
    outputs=dict.fromkeys(("boxes", "var"), "F[height, width, S * R + large, 4]"),
    **floats(*_PRIOR_RULES, **_CELLS, S=2, R=3, large=lambda S: S, hints=["flip"]),
)
def prior_box(
    min_sizes: Array, ratios: Array, variances: Array, max_sizes: Array, **p: Any
) -> tuple[Array, Array]:
    """SSD's boxes around each cell's centre, (index + offset) * step, as shares of the image.

    Each min size m gives m sqrt(r) by m / sqrt(r) for each ratio r, and a square of sqrt(m * max).
    With `min_max_aspect_ratios_order`, exactly one ratio must be 1: it comes first, and the large
    square second. `var` repeats the variances. It is Paddle's prior_box, but `flip` is not read:
    the ratios include their reciprocals. mmcv and torchvision have no such kernel.
    """
    roots = np.sqrt(ratios)
    sizes = min_sizes[:, None, None] * np.stack([roots, 1 / roots], -1)
    at = len(ratios)
    if p["min_max_aspect_ratios_order"]:
        is_one = np.asarray(np.abs(ratios - 1) < 1e-6)
        if is_one.sum() != 1:
            raise opcase.BadParam("ratios must hold 1 exactly once, to put that first")
        sizes, at = sizes[:, np.argsort(~is_one, kind="stable")], 1
    if max_sizes.size:
        sizes = np.insert(sizes, at, np.sqrt(min_sizes * max_sizes)[:, None], 1)
    cells = np.stack(np.meshgrid(np.arange(p["width"]), np.arange(p["height"])), -1)
    centres = ((cells + p["offset"]) * [p["step_w"], p["step_h"]]).astype(sizes.dtype)[:, :, None]
    half, image = sizes.reshape(-1, 2) / 2, np.array([p["im_width"], p["im_height"]], sizes.dtype)
    boxes = np.concatenate([(centres - half) / image, (centres + half) / image], -1)
    return np.clip(boxes, 0, 1) if p["clip"] else boxes, np.broadcast_to(variances, boxes.shape)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _logits(x: Array, S: int, iou_aware: bool, factor: float) -> tuple[Array, Array]:
    """As [N, S, 5 + classes, H, W], and each box's confidence."""
    N, _, H, W = x.shape
    t = x[:, S * iou_aware :].reshape(N, S, x.shape[1] // S - iou_aware, H, W)
    if not iou_aware:
        return t, _sigmoid(t[:, :, 4])
    return t, _sigmoid(t[:, :, 4]) ** (1 - factor) * _sigmoid(x[:, :S]) ** factor


def _predictions(rng: opcase.Rng, shape: Shape, S: int, F: str, **p: Any) -> Array:
    def gaps(x: Array) -> Array:
        confidence = _logits(x, S, p["iou_aware"], p["iou_aware_factor"])[1]
        return np.asarray(np.abs(confidence - p["conf_thresh"]).min(1, keepdims=True))

    return clear_of_jumps(lambda: rng.uniform(-2, 2, shape), gaps, F)


@opcase.op(
    inputs={
        "x": Tensor("F[N, S * (5 + class_num + iou_aware), H, W]", data=_predictions),
        "image_size": Tensor("int32[N, 2]", data=between(40, 200)),
        "anchors": Tensor("int32[2 * S]", data=between(2, 16)),
    },
    outputs={"boxes": "F[N, S, 4, H * W]", "scores": "F[N, S, class_num, H * W]"},
    **floats("min(S, class_num, downsample_ratio) > 0", "0 <= iou_aware_factor <= 1", N=2, S=3),
    decided_per=["N", "S", "H * W"],
)
def yolo_box(x: Array, image_size: Array, anchors: Array, **p: Any) -> tuple[Array, Array]:
    """YOLO's logits (x, y, w, h, object, classes...) as boxes (x1, y1, x2, y2) and class scores.

    If `iou_aware`, the first S channels are IoU logits that share in the confidence. Below
    `conf_thresh`, a box and its scores are 0. image_size is (height, width) and an anchor (width,
    height). Clipping only raises x1 and y1 and only caps x2 and y2. It is Paddle's yolo_box with
    the cells last; mmcv and torchvision have no such kernel.
    """
    N, _, H, W = x.shape
    S, scale = anchors.size // 2, p["scale_x_y"]
    t, confidence = _logits(x, S, p["iou_aware"], p["iou_aware_factor"])
    image = image_size[:, None, ::-1, None, None].astype(x.dtype)
    cell = image / np.array([W, H], x.dtype)[:, None, None]
    centre = np.indices((H, W), x.dtype)[::-1] + scale * _sigmoid(t[:, :, :2]) - (scale - 1) / 2
    size = np.exp(t[:, :, 2:4]) * anchors.reshape(S, 2, 1, 1).astype(x.dtype)
    half = size / (2 * p["downsample_ratio"])
    near, far = (centre - half) * cell, (centre + half) * cell
    if p["clip_bbox"]:
        near, far = np.maximum(near, 0), np.minimum(far, image - 1)
    results = np.concatenate([near, far, confidence[:, :, None] * _sigmoid(t[:, :, 5:])], 2)
    results = np.where(confidence[:, :, None] < p["conf_thresh"], 0, results)
    results = results.reshape(N, S, 4 + p["class_num"], H * W)
    return results[:, :, :4], results[:, :, 4:]
