"""Convolution of sparse voxels, through a rule book of pairs."""

import opcase

opcase.family(
    __name__,
    [
        "get_indice_pairs",
        "indice_convolution_forward",
        "indice_convolution_backward_data",
        "indice_convolution_backward_filter",
    ],
)
