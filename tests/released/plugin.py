"""The kernels behind the saved journal and report: one is right, and one is wrong at 33."""

import numpy as np

import opcase


@opcase.kernel("sqrt", "right")
def right(x):
    return np.sqrt(x)


@opcase.kernel("sqrt", "wrong")
def wrong(x):
    print("a word from the kernel")
    return np.sqrt(x) + np.float32(x.size == 33)
