"""A top k by repeated selection, and its bugs."""

import numpy as np

import opcase


def selecting(bug):
    def topk(x, *, k):
        wide = x.astype(np.int64 if x.dtype.kind == "i" else np.float64)
        lowest = np.iinfo(np.int64).min if x.dtype.kind == "i" else -np.inf
        free = np.ones(x.shape, bool)
        indices = np.zeros((*x.shape[:-1], k), np.int64)
        for rank in range(k):
            left = np.where(free, wide, lowest)
            best = left.max(-1, keepdims=True)
            ties = (left == best) | np.isnan(left)
            if bug != "sentinel":
                ties &= free
            pick = ties.argmax(-1, keepdims=True)
            indices[..., rank] = pick[..., 0]
            if bug == "strikes_value":
                free &= ~ties
            np.put_along_axis(free, pick, False, -1)
        return np.take_along_axis(x, indices, -1), indices

    return topk


opcase.kernel("topk", "sound_topk")(selecting(None))
opcase.kernel("topk", "topk_marks_with_minus_inf")(selecting("sentinel"))
opcase.kernel("topk", "topk_skips_equal_values")(selecting("strikes_value"))

EXPECTED = {
    "topk_marks_with_minus_inf": ("topk", "values", "indices: "),
    "topk_skips_equal_values": ("topk", "values", "values: "),
}
