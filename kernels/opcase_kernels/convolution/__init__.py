"""Convolution in two and three dimensions, and its two gradients."""

import opcase

opcase.family(
    __name__, ["convolution_forward", "convolution_backward_data", "convolution_backward_filter"]
)
