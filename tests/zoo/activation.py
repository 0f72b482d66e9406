"""Activation kernels with one bug each."""

import math

import numpy as np
from planting import register, wide


def gelu(bug, x, *, approximate):
    z = wide(x)
    if approximate == "tanh" or bug == "gelu_always_tanh":
        step = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
    else:
        step = np.vectorize(math.erf, otypes=[z.dtype])(z * math.sqrt(0.5))
    return np.asarray(0.5 * z * (1 + step), x.dtype)


def sigmoid(bug, z):
    with np.errstate(all="ignore"):
        if bug == "silu_exp_overflows":
            return np.exp(z) / (1 + np.exp(z))
        return 1 / (1 + np.exp(-z))


def silu(bug, x):
    return np.asarray(wide(x) * sigmoid(bug, wide(x)), x.dtype)


def swiglu(bug, gate, up):
    gating = up if bug == "swiglu_halves_swapped" else gate
    return np.asarray(wide(gate) * sigmoid(bug, wide(gating)) * wide(up), gate.dtype)


register("sound_activation", gelu, silu, swiglu)
register("gelu_always_tanh", gelu)
register("silu_exp_overflows", silu)
register("swiglu_halves_swapped", swiglu)

EXPECTED = {
    "gelu_always_tanh": ("gelu", "values", "elements are wrong"),
    "silu_exp_overflows": ("silu", "values", "got nan"),
    "swiglu_halves_swapped": ("swiglu", "values", "elements are wrong"),
}
