"""Resampling a map: at a grid, along and around boxes, or by learnt kernels."""

import opcase

opcase.family(
    __name__,
    [
        "roi_crop_forward",
        "roi_crop_backward",
        "border_align_forward",
        "border_align_backward",
        "rotated_feature_align_forward",
        "rotated_feature_align_backward",
        "carafe_forward",
        "carafe_backward",
    ],
)
