"""Neighbours, interpolation and pooling in point clouds."""

import opcase

opcase.family(
    __name__,
    [
        "ball_query",
        "three_nn_forward",
        "three_interpolate_forward",
        "three_interpolate_backward",
        "points_in_boxes",
        "roipoint_pool3d",
        "roiaware_pool3d_forward",
        "roiaware_pool3d_backward",
    ],
)
