"""Signatures and references of the ops that suppress overlapping boxes."""

import math
from functools import partial
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Outputs, Shape
from opcase_kernels.declaring import floats
from opcase_kernels.drawing import between, clear_of_jumps, distinct
from opcase_kernels.gathering import padded, past
from opcase_kernels.nms.greedy import Overlap, by_score, clustered, confidences, suppress
from opcase_kernels.polygons import rotated_iou, shared_area, signed_area, upright_areas

_SWAPPED = "NMS_INPUT_LAYOUT_ATTR_NUM"
_BY_CLASS = "NMS_BATCH_AND_CLASS"
_ROWS, _COLUMNS = "NMS_CONFIDENCE_AND_POS_1", "NMS_CONFIDENCE_AND_POS_2"
# Where (cx, cy, w, h, angle) are among the seven numbers of a box in space.
_FROM_ABOVE = [0, 1, 3, 4, 6]


def _upright_iou(a: Array, b: Array, offset: float) -> Any:
    shared, first, second = upright_areas(a, b, offset)
    return shared / (first + second - shared)


def _diagonal(boxes: Array, is_centred: bool) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:4]
    if is_centred:
        first, second = first - second / 2, first + second / 2
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)


def _overlap(width: int, box_mode: str, algo: str, offset: float, batch: Shape) -> Overlap:
    if width == 7:
        return lambda a, b: rotated_iou(a[..., _FROM_ABOVE], b[..., _FROM_ABOVE])
    diagonal = partial(_diagonal, is_centred=box_mode == "NMS_BOX_CENTER")
    offset = offset if batch or algo == "NMS_ALGO_INCLUDE_BOUNDARY" else 0
    return lambda a, b: _upright_iou(diagonal(a), diagonal(b), offset)


def _boxes(rng: opcase.Rng, batch: Shape, n: int, width: int, box_mode: str, **p: Any) -> Array:
    def make(boxes: Array) -> Array:
        if width == 7:
            return boxes[..., [0, 1, 4, 2, 3, 2, 4]]
        return boxes[..., :4] if box_mode == "NMS_BOX_CENTER" else _diagonal(boxes, True)

    overlap = _overlap(width, box_mode, p["algo"], p["offset"], batch)
    boxes = np.empty((*batch, n, width))
    for image in np.ndindex(batch):
        boxes[image] = clustered(rng, n, make, overlap, p["iou_threshold"], p["F"])
    return boxes.swapaxes(-1, -2) if p["input_layout"] == _SWAPPED else boxes


def _result_dims(width: int, n: int, mode: str, groups: Shape, max_output_boxes: int) -> Shape:
    most = max_output_boxes
    shapes = {_ROWS: (most, 5), _COLUMNS: (5, most), _BY_CLASS: (math.prod(groups) * most, 3)}
    return (n,) if width == 7 else shapes.get(mode, (most,))


def _spare(expected: Any, mode: str, width: int, pad_to_max_output_size: bool) -> Array:
    if mode == _COLUMNS and width == 4:
        spare = past(expected["count"], expected["result"].T.shape).T
    else:
        spare = past(expected["count"], expected["result"].shape)
    return spare & (width == 7 or not pad_to_max_output_size)


@opcase.op(
    inputs={
        "boxes": Tensor("F[*batch, width if swapped else n, n if swapped else width]", data=_boxes),
        "scores": Tensor("S[*groups, n if width == 4 else unread]", data=confidences),
    },
    outputs={
        "result": Tensor("R[*result_dims]", unspecified=_spare),
        "count": Tensor("I[1]", zeroed=True),
    },
    dtypes={"F": FLOATS, "S": FLOATS, "I": ["int32", "uint32"]},
    derived={
        "swapped": f"input_layout == '{_SWAPPED}'",
        "result_dims": _result_dims,
        "R": f"F if width == 4 and mode in ('{_ROWS}', '{_COLUMNS}') else I",
    },
    defaults={
        "S": lambda F: F,
        "width": 4,
        "n": 37,
        "unread": lambda n: n,
        "batch": lambda mode: (2,) if mode == _BY_CLASS else (),
        "groups": lambda batch, mode: (*batch, 3 if mode == _BY_CLASS else 1) if batch else (),
    },
    where=[
        "width == 4 and len(batch) <= 1 or width == 7 and len(batch) == 0",
        "width == 7 or len(groups) == 2 * len(batch) and groups[:1] == batch",
        f"width == 7 or prod(groups) == 1 or mode == '{_BY_CLASS}'",
        "S == F or S == 'float16' and F == 'float32' and len(batch) == 0",
        "max_output_boxes >= 0 and 0 <= confidence_threshold <= 1 and offset in (0, 1)",
    ],
    exact={"offset": True},
    decided_per=[],
    hints=["run_mode", "is_use_v2_api", "soft_nms_sigma"],
)
def nms(
    boxes: Array,
    scores: Array,
    *,
    mode: str,
    max_output_boxes: int,
    iou_threshold: float,
    confidence_threshold: float,
    input_layout: str,
    box_mode: str,
    algo: str,
    offset: float,
) -> tuple[Array, Array]:
    """Keeps boxes by falling score, unless their IoU with one already kept is over the threshold.

    Only scores over `confidence_threshold` take part. Boxes [n, 4] have scores [n]. Boxes [B, n, 4]
    have scores [B, classes, n], and each image and class keeps its own `max_output_boxes`. By
    `mode`, the result has indices, rows of (score, box), those transposed, or rows of (image,
    class, index). Past `count` it is unspecified, unless `pad_to_max_output_size` asks for zeros.
    `offset` is added to each side if the boxes are batched or `algo` includes the boundary.

    Boxes [n, 7] are (x, y, z, dx, dy, dz, radians), seen from above. They are taken in the order
    given, with no limit, and scores are not read. MLU-OPS' baseline counts a corner within 0.01 of
    a box as inside; this IoU is exact.

    The three forms are torchvision's and mmcv's nms, ONNX's NonMaxSuppression, and mmcv's nms3d
    after its sort. Unlike the first two, it has a fixed capacity and sorts each box's corners.
    """
    boxes = boxes.swapaxes(-1, -2) if input_layout == _SWAPPED else boxes
    *batch, n, width = boxes.shape
    overlap = _overlap(width, box_mode, algo, offset, tuple(batch))
    if width == 7:
        kept = suppress(boxes, np.arange(n), overlap, iou_threshold, n)
        return padded(kept, n), np.array([kept.size])
    if not batch:
        boxes, scores = boxes[None], scores[None, None]
    found: list[tuple[int, int, int]] = []
    for image, group in np.ndindex(scores.shape[:2]):
        own = scores[image, group]
        order = by_score(own)[: np.count_nonzero(own > confidence_threshold)]
        kept = suppress(boxes[image], order, overlap, iou_threshold, max_output_boxes)
        found += [(image, group, index) for index in kept]
    rows = np.array(found, np.int64).reshape(-1, 3)
    if mode in (_ROWS, _COLUMNS):
        rows = np.hstack([scores[0, 0, rows[:, 2], None], boxes[0, rows[:, 2]]])
    elif mode == "NMS_INDICES":
        rows = rows[:, 2]
    result = padded(rows, math.prod(scores.shape[:2]) * max_output_boxes)
    return result.T if mode == _COLUMNS else result, np.array([len(found)])


def _kept(boxes: Array, scores: Array, iou_threshold: float, favoured: Any = ()) -> Array:
    """Of rotated boxes or of quadrilaterals. Among equal scores, the `favoured` come first."""
    order = np.array(list(dict.fromkeys([*favoured, *range(len(boxes))])), np.int64)
    order = order[by_score(scores[order])]
    if boxes.shape[1] == 9:
        return np.sort(suppress(boxes, order, _polygon_iou, iou_threshold, len(boxes)))
    return suppress(boxes, order, rotated_iou, iou_threshold, len(boxes))


def _is_greedy(boxes: Array, iou_threshold: float, out: Any, scores: Any = None) -> bool:
    """Equal scores have no order here, so the kernel's own is tried."""
    if scores is None:
        scores = boxes[:, 8]
    own = out["kept"][: out["count"][0]]
    kept = _kept(boxes, scores, iou_threshold, own % max(len(boxes), 1))
    return kept.size == out["count"][0] and np.array_equal(kept, own)


_LIST = Tensor("int32[n]", unspecified=lambda expected, n: past(expected["count"], (n,)))
_KEPT: dict[str, Any] = {
    "outputs": {"kept": _LIST, "count": Tensor("int32[1]", zeroed=True)},
    "accept": dict.fromkeys(("kept", "count"), _is_greedy),
    "dtypes": {"F": FLOATS},
    "decided_per": [],
}


def _rotated(rng: opcase.Rng, n: int, width: int, iou_threshold: float, F: str) -> Array:
    boxes = clustered(rng, n, lambda boxes: boxes, rotated_iou, iou_threshold, F)
    return np.hstack([boxes, rng.integers(0, 3, (n, width - 5))])


@opcase.op(
    inputs={"boxes": Tensor("F[n, width]", data=_rotated), "scores": Tensor("F[n]", data=distinct)},
    **_KEPT,
    defaults={"n": 37, "width": 5},
    where=["width in (5, 6)"],
)
def nms_rotated(boxes: Array, scores: Array, *, iou_threshold: float) -> tuple[Array, Array]:
    """As nms, for boxes (cx, cy, w, h, radians), with no limit and no least score.

    It is mmcv's nms_rotated on CUDA: a sixth column, the label, is not read. On a CPU, mmcv also
    suppresses at an IoU equal to the threshold.
    """
    kept = _kept(boxes, scores, iou_threshold)
    return padded(kept, len(boxes)), np.array([kept.size])


def _polygon_iou(a: Array, b: Array) -> Any:
    a, b = (rows[..., :8].reshape(*rows.shape[:-1], 4, 2) for rows in (a, b))
    shared = shared_area(a, b)
    union = np.abs(signed_area(a)) + np.abs(signed_area(b)) - shared
    return np.where(union == 0, shared + 1, shared / np.where(union == 0, 1, union))


def _quadrilaterals(rng: opcase.Rng, n: int, iou_threshold: float, F: str) -> Array:
    def make(boxes: Array) -> Array:
        """A vertex in each quadrant about the centre, either way round. Some are not convex."""
        quadrants = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
        reach = boxes[..., None, 2:4] * rng.uniform(0.1, 0.7, (*boxes.shape[:2], 4, 2)) * quadrants
        reach[..., 0] *= np.where(boxes[..., 4:] < 0, -1, 1)
        return np.asarray((boxes[..., None, :2] + reach).reshape(*boxes.shape[:2], 8))

    outlines = clustered(rng, n, make, _polygon_iou, iou_threshold, F)
    return np.hstack([outlines, distinct(rng, (n, 1))])


@opcase.op(inputs={"boxes": Tensor("F[n, 9]", data=_quadrilaterals)}, **_KEPT, defaults={"n": 37})
def poly_nms(boxes: Array, *, iou_threshold: float) -> tuple[Array, Array]:
    """As nms_rotated, for rows of four vertices (x, y) and a score. The indices come ascending.

    An outline may go either way round, and need not be convex. Two with no area suppress each
    other. It is the DOTA tools' poly_nms; mmcv's nms_quadri gives its indices by score.
    """
    kept = _kept(boxes, boxes[:, 8], iou_threshold)
    return padded(kept, len(boxes)), np.array([kept.size])


def _decoded(deltas: Array, anchors: Array, variances: Array, image: Array, offset: int) -> Any:
    """As [N, candidates, 4], clipped to each image."""
    anchors = anchors.reshape(-1, 4)
    moves = deltas.reshape(len(deltas), *anchors.shape) * variances.reshape(-1, 4)
    size = anchors[:, 2:] - anchors[:, :2] + offset
    centre = anchors[:, :2] + size / 2 + moves[..., :2] * size
    half = size * np.exp(np.minimum(moves[..., 2:], math.log(1000 / 16))) / 2
    boxes = np.concatenate([centre - half, centre + half - offset], -1)
    return np.maximum(np.minimum(boxes, image[:, None, [1, 0, 1, 0]] - offset), 0)


def _anchors(rng: opcase.Rng, shape: Shape) -> Array:
    centres = 8 * np.moveaxis(np.indices(shape[:2])[::-1], 0, -1)[:, :, None] + 4
    half = rng.uniform(2, 9, (*shape[:3], 2))
    return np.concatenate([centres - half, centres + half], -1)


def _deltas(anchors: Array, variances: Array, image_shape: Array, **p: Any) -> Array:
    N, H, W, A, offset = p["N"], p["H"], p["W"], p["A"], p["pixel_offset"]

    def gaps(deltas: Array) -> Array:
        boxes = _decoded(deltas, anchors, variances, image_shape, offset)
        found = np.abs(boxes[..., 2:] - boxes[..., :2] + offset - max(p["min_size"], 1)).min(-1)
        # A box is too small to overlap much with one that is over three rows of cells before it.
        for back in range(1, min((3 * W + 4) * A, H * W * A, 256)):
            iou = _upright_iou(boxes[:, back:], boxes[:, :-back], offset)
            found[:, back:] = np.fmin(found[:, back:], np.abs(iou - p["nms_thresh"]))
        return np.asarray(found)

    deltas = clear_of_jumps(lambda: p["rng"].uniform(-1, 1, (N, H * W * A, 4)), gaps, p["F"])
    return deltas.reshape(N, H, W, 4 * A)


def _image_shapes(rng: opcase.Rng, N: int, H: int, W: int) -> Array:
    return rng.uniform(6 * np.array([H, W]), 9 * np.array([H, W]), (N, 2))


def _unused(expected: Outputs) -> Array:
    return past(expected["total"], expected["probs"].shape)


@opcase.op(
    inputs={
        "scores": Tensor("F[N, H, W, A]", data=distinct),
        "deltas": Tensor("F[N, H, W, 4 * A]", data=_deltas),
        "anchors": Tensor("F[H, W, A, 4]", data=_anchors),
        "variances": Tensor("F[H, W, A, 4]", data=between(0.2, 0.6)),
        "image_shape": Tensor("F[N, 2]", data=_image_shapes),
    },
    outputs={
        "rois": Tensor("F[N * post_nms_top_n, 4]", unspecified=_unused),
        "probs": Tensor("F[N * post_nms_top_n, 1]", unspecified=_unused),
        "counts": "int32[N]",
        "total": Tensor("int32[1]", zeroed=True),
    },
    **floats("eta >= 1", "min(nms_thresh, post_nms_top_n, H, W, A) > 0", N=2, H=3, W=5, A=2),
    decided_per=[],
)
def generate_proposals_v2(
    scores: Array, deltas: Array, anchors: Array, variances: Array, image_shape: Array, **p: Any
) -> tuple[Array, Array, Array, Array]:
    """Decodes the `pre_nms_top_n` best anchors of each image, drops small boxes and suppresses.

    Deltas times variances move the centre and scale the size, by at most 1000 / 16. Boxes are
    clipped to the image (height, width), and `min_size` counts as at least 1. An image with no box
    left gives one of zeros. The images' rows follow without gaps. It is Paddle's generate_proposals
    with channels last; mmcv and torchvision have no such kernel.
    """
    offset, most = int(p["pixel_offset"]), p["post_nms_top_n"]
    decoded = _decoded(deltas, anchors, variances, image_shape, offset)
    found = []
    for boxes, own, image in zip(decoded, scores, image_shape, strict=True):
        order = by_score(own.ravel())[: max(p["pre_nms_top_n"], 0) or None]
        size = boxes[:, 2:] - boxes[:, :2] + offset
        fits = size >= max(p["min_size"], 1)
        if offset:
            fits &= boxes[:, :2] + size / 2 <= image[::-1]
        order = order[np.asarray(fits.all(1))[order]]
        kept = suppress(boxes, order, partial(_upright_iou, offset=offset), p["nms_thresh"], most)
        found.append(padded(np.hstack([boxes, own.reshape(-1, 1)])[kept], max(kept.size, 1)))
    rows = padded(np.concatenate([np.zeros((0, 5), scores.dtype), *found]), len(scores) * most)
    counts = np.array([len(each) for each in found], np.int64)
    return rows[:, :4], rows[:, 4:], counts, counts.sum(keepdims=True)
