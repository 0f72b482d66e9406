"""What several of the zoo's plugins share."""

from functools import partial

import numpy as np

import opcase


def wide(x):
    """16-bit values as the float32 in which kernels compute."""
    return x.astype(np.float32) if x.dtype.itemsize == 2 else x


def register(backend, *kernels, **declaration):
    """Each function is named after its op, and takes the backend's name as its bug."""
    for kernel in kernels:
        opcase.kernel(kernel.__name__, backend, **declaration)(partial(kernel, backend))
