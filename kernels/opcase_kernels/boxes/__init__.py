"""Overlaps of boxes, and the boxes that detectors start from or decode."""

import opcase

opcase.family(
    __name__,
    [
        "bbox_overlaps",
        "box_iou_rotated",
        "diff_iou_rotated_sort_vertices_forward",
        "prior_box",
        "yolo_box",
    ],
)
