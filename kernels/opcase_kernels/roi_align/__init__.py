"""Pooling regions of a map by bilinear samples: upright, rotated and deformable."""

import opcase

opcase.family(
    __name__,
    [
        "roialign_forward",
        "roi_align_backward",
        "roi_align_rotated_forward",
        "roi_align_rotated_backward",
        "deform_roi_pool_forward",
        "deform_roi_pool_backward",
    ],
)
