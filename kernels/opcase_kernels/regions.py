"""What the ops that pool regions of an NHWC map share."""

from functools import partial

import numpy as np

from opcase import Tensor
from opcase_kernels.common import Array
from opcase_kernels.gathering import check_indices

nhwc = partial(Tensor, layout="NHWC")
MAP = "F[N, H, W, C]"
POOLED = "[K, pooled_height, pooled_width, C]"
SIZES = {"N": 2, "H": 11, "W": 13, "C": 3, "K": 7, "pooled_height": 3, "pooled_width": 2}
# The pixels along a drawn region, so that the work grows no faster than the tensors do.
LONGEST = 64


def images(rois: Array, count: int) -> Array:
    """A region's first number, truncated."""
    check_indices("rois", np.trunc(rois[:, 0]), count)
    return np.asarray(rois[:, 0], np.int64)
