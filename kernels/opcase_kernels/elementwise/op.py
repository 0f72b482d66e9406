"""Signatures and references of the elementwise ops."""

import math

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Outputs, Shape, present

_PARTS = {"complex64": "float32", "complex128": "float64"}


def _signed(rng: opcase.Rng, shape: Shape, F: str) -> Array:
    if F.startswith("int"):
        return rng.integers(-100, 101, shape)
    real = rng.uniform(shape=shape)
    return real + 1j * rng.uniform(shape=shape) if F in _PARTS else real


def _positive(rng: opcase.Rng, shape: Shape) -> Array:
    """Values on both sides of 1, over twelve binades."""
    return np.asarray(np.ldexp(rng.uniform(1, 2, shape), rng.integers(-6, 6, shape)))


def _radicands(rng: opcase.Rng, shape: Shape, F: str) -> Array:
    return rng.integers(0, 1000, shape) if F == "int32" else _positive(rng, shape)


def _nonzero(rng: opcase.Rng, shape: Shape) -> Array:
    return np.asarray(np.copysign(rng.uniform(0.25, 4, shape), rng.uniform(shape=shape)))


@opcase.op(
    name="abs",
    inputs={"x": Tensor("F[...]", data=_signed, special=[-0.0, -math.inf, math.nan, -1e30])},
    outputs={"y": "R[...]"},
    dtypes={"F": [*FLOATS, "int32", "int8", *_PARTS]},
    derived={"R": lambda F: _PARTS.get(F, F)},
    work="prod(dims)",
)
def absolute(x: Array) -> Array:
    """y = |x|, which for a complex x is real: sqrt(re² + im²).

    The most negative integer of a type is its own result.
    """
    return np.asarray(np.abs(x))


def _broadcast(x_dims: Shape, y_dims: Shape) -> Shape:
    try:
        return np.broadcast_shapes(x_dims, y_dims)
    except ValueError:
        raise opcase.BadParam(f"x {list(x_dims)} and y {list(y_dims)} do not broadcast") from None


@opcase.op(
    inputs={"x": "F[*x_dims]", "y": Tensor("F[*y_dims]", data=_nonzero, special=[0, -math.inf])},
    outputs={"z": "F[...]"},
    dtypes={"F": FLOATS},
    derived={"dims": _broadcast},
    defaults={"y_dims": lambda x_dims: x_dims},
    hints=["prefer"],
    work="prod(dims)",
)
def div(x: Array, y: Array) -> Array:
    """z = x / y, with NumPy's broadcasting. Division by zero gives an infinity or NaN."""
    return np.asarray(x / y)


@opcase.op(
    inputs={"x": Tensor("F[...]", data=_positive, special=[0, 1, -1, math.inf])},
    outputs={"y": "F[...]"},
    dtypes={"F": FLOATS},
    opt_in=["log_base"],
    hints=["prefer"],
    work="prod(dims)",
)
def log(x: Array, *, log_base: str) -> Array:
    """The logarithm of x to the base e, 2 or 10: -inf at zero and NaN below it."""
    base = {"MLUOP_LOG_E": math.e, "MLUOP_LOG_2": 2, "MLUOP_LOG_10": 10}[log_base]
    return np.asarray(np.log(x) / math.log(base))


@opcase.op(
    inputs={"x": Tensor("F[...]", data=_radicands)},
    outputs={"y": "R[...]"},
    dtypes={"F": [*FLOATS, "int32"]},
    derived={"R": lambda F: "float32" if F == "int32" else F},
    hints=["prefer"],
    work="prod(dims)",
)
def sqrt(x: Array) -> Array:
    """y = √x, and NaN for a negative x. An int32 input gives float32."""
    return np.asarray(np.sqrt(x))


@opcase.op(
    inputs={
        "y": Tensor("F[...]", data=lambda rng, shape: np.sqrt(_positive(rng, shape))),
        "dy": "F[...]",
    },
    outputs={"dx": "F[...]"},
    dtypes={"F": FLOATS},
    forward="sqrt",
    gradients={"dy": "y", "dx": "x"},
    work="2 * prod(dims)",
)
def sqrt_backward(y: Array, dy: Array) -> Array:
    """dx = dy / (2 y), where y is the result of sqrt and not its input."""
    return np.asarray(dy / (2 * y))


def _log_gamma(value: float) -> float:
    try:
        return math.lgamma(value)
    except (ValueError, OverflowError):
        return math.inf


@opcase.op(
    inputs={
        "x": Tensor(
            "F[...]",
            data=lambda rng, shape: rng.uniform(-4, 12, shape),
            special=[0, -3, 1, 2, 200, math.inf],
        )
    },
    outputs={"y": "F[...]"},
    dtypes={"F": FLOATS},
    in_place=lambda inplace: {"y": "x"} if inplace else {},
    work="prod(dims)",
)
def lgamma(x: Array) -> Array:
    """y = ln |Γ(x)|, which is +inf at 0, -1, -2, ... With `inplace`, y is written over x."""
    return np.fromiter(map(_log_gamma, x.flat), x.dtype, x.size).reshape(x.shape)


def _exponents(start: float, end: float, steps: int) -> Array:
    return start + np.arange(steps) * (end - start) / max(steps - 1, 1)


def _near_powers(out: Outputs, F: str, start: float, end: float, steps: int, base: float) -> Array:
    """The elements that rounding of the exponent explains; no input reveals that sensitivity."""
    got = out["y"][:steps]
    roundoff = 2.0**-53 if F == "float64" else 2.0**-24
    exponents = _exponents(start, end, steps)
    drift = 8 * roundoff * max(abs(start), abs(end))
    with np.errstate(all="ignore"):
        ends = np.stack([base ** (exponents + shift) for shift in (-drift, 0, drift)])
        slack = 8 * roundoff * np.abs(ends)
        low, high = np.fmin.reduce(ends - slack), np.fmax.reduce(ends + slack)
    if F == "int32":
        undefined = ~(np.maximum(-low, high) < 2**31)
        right = undefined | (np.trunc(low) <= got) & (got <= np.trunc(high))
    else:
        right = (low <= got) & (got <= high)
    return np.concatenate([right, np.ones(out["y"].size - steps, bool)])


@opcase.op(
    inputs={},
    outputs={"y": Tensor("F[length]", accept=_near_powers)},
    dtypes={"F": [*FLOATS, "int32"]},
    defaults={"length": lambda steps: max(steps, 0)},
    where=["0 <= steps <= length"],
    work="3 * steps",
)
def logspace(*, start: float, end: float, steps: int, base: float, spec: opcase.Spec) -> Array:
    """y[i] = base ** (start + i (end - start) / (steps - 1)); a single step gives base ** start.

    Elements past `steps` are unspecified. int32 truncates each power toward zero, and leaves one
    that does not fit unspecified. `start` and `end` keep their fractions in every dtype.
    """
    y = present(spec, "y")
    powers = np.pad(base ** _exponents(start, end, steps), (0, y.size - steps))
    return powers.astype(np.int64) if y.dtype == "int32" else powers
