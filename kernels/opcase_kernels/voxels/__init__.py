"""Gathering points into voxels."""

import opcase

opcase.family(
    __name__,
    [
        "voxelization",
        "dynamic_point_to_voxel_forward",
        "dynamic_point_to_voxel_backward",
        "voxel_pooling_forward",
    ],
)
