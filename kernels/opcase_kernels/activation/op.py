"""Signatures and references of the activation functions."""

import math
from typing import Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, AnyArray, Array, Shape, is_numpy


def _around_the_bend(rng: opcase.Rng, shape: Shape) -> Array:
    return rng.normal(0, 2, shape)


_X = Tensor("F[*dims]", data=_around_the_bend, special=[100, -100, 0])


def _gelu_step(x: AnyArray, approximate: str) -> AnyArray:
    """erf(x / √2), or what takes its place."""
    if approximate == "tanh":
        return opcase.namespace(x).tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    if not is_numpy(x):  # the array API has no erf
        return (x / math.sqrt(2)).erf()
    # The bound sees the steps of np.vectorize, and not those of a loop over Python's floats.
    return np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2))


@opcase.op(
    inputs={"x": _X},
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    opt_in=["approximate"],
    work="8 * prod(dims)",
    portable=True,
)
def gelu(x: AnyArray, *, approximate: Literal["none", "tanh"] = "none") -> AnyArray:
    """y = x / 2 * (1 + erf(x / √2)).

    With approximate="tanh", tanh(√(2/π) * (x + 0.044715 * x³)) takes the place of erf(x / √2).
    """
    # Written with 1 + erf, as kernels are, so that the bound allows for its cancellation.
    return x / 2 * (1 + _gelu_step(x, approximate))


@opcase.op(
    inputs={"x": _X},
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    work="4 * prod(dims)",
    portable=True,
)
def silu(x: AnyArray) -> AnyArray:
    """y = x * sigmoid(x) = x / (1 + exp(-x))."""
    return x / (1 + opcase.namespace(x).exp(-x))


@opcase.op(
    inputs={"gate": _X, "up": "F[*dims]"},
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    work="5 * prod(dims)",
    portable=True,
)
def swiglu(gate: AnyArray, up: AnyArray) -> AnyArray:
    """y = silu(gate) * up. The two have one shape; neither is broadcast."""
    return silu(gate) * up


@opcase.op(
    inputs={"x": _X, "dy": "F[*dims]"},
    outputs={"dx": "F[*dims]"},
    dtypes={"F": FLOATS},
    forward="gelu",
    gradients={"dx": "x", "dy": "y"},
    opt_in=["approximate"],
    work="16 * prod(dims)",
    portable=True,
)
def gelu_backward(
    x: AnyArray, dy: AnyArray, *, approximate: Literal["none", "tanh"] = "none"
) -> AnyArray:
    """The gradient of gelu, from its input."""
    step = _gelu_step(x, approximate)
    if approximate == "tanh":
        bell = (1 - step * step) * (1 + 3 * 0.044715 * x * x)
    else:
        bell = opcase.namespace(x).exp(-x * x / 2)
    return dy * ((1 + step) / 2 + x * bell / math.sqrt(2 * math.pi))


@opcase.op(
    inputs={"x": _X, "dy": "F[*dims]"},
    outputs={"dx": "F[*dims]"},
    dtypes={"F": FLOATS},
    forward="silu",
    gradients={"dx": "x", "dy": "y"},
    work="8 * prod(dims)",
    portable=True,
)
def silu_backward(x: AnyArray, dy: AnyArray) -> AnyArray:
    """dx = dy * s * (1 + x * (1 - s)), with s = sigmoid(x)."""
    s = 1 / (1 + opcase.namespace(x).exp(-x))
    return dy * s * (1 + x * (1 - s))


@opcase.op(
    inputs={"gate": _X, "up": "F[*dims]", "dy": "F[*dims]"},
    outputs={"dgate": "F[*dims]", "dup": "F[*dims]"},
    dtypes={"F": FLOATS},
    forward="swiglu",
    gradients={"dgate": "gate", "dup": "up", "dy": "y"},
    work="11 * prod(dims)",
    portable=True,
)
def swiglu_backward(gate: AnyArray, up: AnyArray, dy: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The gradients of swiglu, from its inputs."""
    return silu_backward(gate, dy * up), dy * silu(gate)
