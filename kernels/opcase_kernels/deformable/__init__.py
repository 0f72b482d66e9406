"""Deformable convolution and multi-scale deformable attention."""

import opcase

opcase.family(
    __name__,
    [
        "dcn_forward",
        "dcn_backward_data",
        "dcn_backward_weight",
        "ms_deform_attn_forward",
        "ms_deform_attn_backward",
    ],
)
