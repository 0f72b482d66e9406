"""Signatures and references of the activation functions."""

import math
from typing import Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Shape


def _around_the_bend(rng: opcase.Rng, shape: Shape) -> Array:
    return rng.normal(0, 2, shape)


@opcase.op(
    inputs={"x": Tensor("F[*dims]", data=_around_the_bend, special=[100, -100, 0])},
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    opt_in=["approximate"],
    work="8 * prod(dims)",
)
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    """y = x / 2 * (1 + erf(x / √2)).

    With approximate="tanh", tanh(√(2/π) * (x + 0.044715 * x³)) takes the place of erf(x / √2).
    """
    # Written with 1 + erf, as kernels are, so that the bound allows for its cancellation.
    if approximate == "tanh":
        step = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        values = map(math.erf, np.ravel(x / math.sqrt(2)).tolist())
        step = np.fromiter(values, x.dtype, x.size).reshape(x.shape)
    return np.asarray(x / 2 * (1 + step))


@opcase.op(
    inputs={"x": Tensor("F[*dims]", data=_around_the_bend, special=[100, -100, 0])},
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    work="4 * prod(dims)",
)
def silu(x: Array) -> Array:
    """y = x * sigmoid(x) = x / (1 + exp(-x))."""
    return np.asarray(x / (1 + np.exp(-x)))


@opcase.op(
    inputs={
        "gate": Tensor("F[*dims]", data=_around_the_bend, special=[100, -100, 0]),
        "up": "F[*dims]",
    },
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    work="5 * prod(dims)",
)
def swiglu(gate: Array, up: Array) -> Array:
    """y = silu(gate) * up. The two have one shape; neither is broadcast."""
    return np.asarray(silu(gate) * up)
