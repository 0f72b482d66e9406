"""Quantising to 4, 6 and 8 bits and back, with a scale for a tensor, a row or a block."""

import opcase

opcase.family(
    __name__, ["quantize", "dequantize", "dynamic_quantize", "mx_quantize", "nvfp4_quantize"]
)
