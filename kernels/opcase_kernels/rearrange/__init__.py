"""Ops of vision models that only move values."""

import opcase

opcase.family(
    __name__,
    [
        "masked_im2col_forward",
        "masked_col2im_forward",
        "psamask_forward",
        "psamask_backward",
        "tin_shift_forward",
        "tin_shift_backward",
        "active_rotated_filter_forward",
    ],
)
