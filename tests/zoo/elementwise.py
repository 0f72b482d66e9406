"""abs and div with the shortcuts that elementwise kernels take."""

import numpy as np

import opcase


def modulus(bug):
    def absolute(x):
        if x.dtype.kind != "c":
            return np.asarray(np.abs(x))
        with np.errstate(all="ignore"):
            if bug == "squares":
                return np.asarray(np.sqrt(x.real * x.real + x.imag * x.imag))
            return np.asarray(np.hypot(x.real, x.imag))

    return absolute


def flat_division(bug):
    def div(x, y):
        shape = np.broadcast_shapes(x.shape, y.shape)
        # The bug is to index a smaller operand modulo its size, which suits only leading axes.
        expand = np.resize if bug == "modulo" else np.broadcast_to
        with np.errstate(all="ignore"):
            return np.asarray(expand(x, shape) / expand(y, shape), x.dtype)

    return div


opcase.kernel("abs", "sound_elementwise")(modulus(None))
opcase.kernel("div", "sound_elementwise")(flat_division(None))
opcase.kernel("abs", "abs_squares_overflow")(modulus("squares"))
opcase.kernel("div", "div_broadcast_by_modulo")(flat_division("modulo"))

EXPECTED = {
    "abs_squares_overflow": ("abs", "values", "all infinite"),
    "div_broadcast_by_modulo": ("div", "values", "z: 132 of 165"),
}
