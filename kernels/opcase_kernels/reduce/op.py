import math

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Shape, present
from opcase_kernels.reduce.axes import EXTREMES, PREFIX, reduced_axes, result_shape

_NO_INDICES = PREFIX + "NO_INDICES"
_MODE_DTYPES = {
    **dict.fromkeys(("ADD", "AVG", "MUL", *EXTREMES), (*FLOATS, "int32", "int64")),
    **dict.fromkeys(("NORM1", "ASUM", "SUMSQ", "NORM2", "NORMP"), FLOATS),
    **dict.fromkeys(("AND", "OR"), (*FLOATS, "int8", "uint8", "bool")),
}


def _default_result(dims: Shape, axis: int, axises: Shape, keep_dims: bool) -> Shape:
    # Wrong axes are left for `_check` to refuse.
    axes = range(len(dims)) if (axises or (axis,)) == (-1,) else axises or (axis,)
    return tuple(1 if i in axes else n for i, n in enumerate(dims) if keep_dims or i not in axes)


def _check(
    T: str,
    dims: Shape,
    axis: int,
    axises: Shape,
    mode: str,
    is_indices: str,
    indices_type: str,
    p: float,
    result: Shape | None = None,
) -> None:
    kind = mode.removeprefix(PREFIX)
    if T not in _MODE_DTYPES[kind]:
        raise opcase.NotSupported(f"{mode} takes {', '.join(_MODE_DTYPES[kind])}, not {T}")
    if kind == "NORMP" and not 0 <= p < math.inf:
        raise opcase.BadParam(f"p must be finite and not negative, but is {p}")
    axes = reduced_axes(len(dims), axis, axises)
    if is_indices != _NO_INDICES:
        if kind not in EXTREMES:
            raise opcase.BadParam(f"only a maximum or a minimum has indices, not {mode}")
        if len(axes) != 1 or dims[axes[0]] == 0:
            raise opcase.BadParam("indices need a single axis that is not empty")
        if dims[axes[0]] > (2**15 if indices_type == "BIT16_INDICES" else 2**31):
            raise opcase.BadParam(f"an axis of {dims[axes[0]]} is too long for {indices_type}")
    left = [n for i, n in enumerate(dims) if i not in axes]
    if result is not None and [n for n in result if n != 1] != [n for n in left if n != 1]:
        raise opcase.BadParam(f"the output has shape {list(result)}, but the axes leave {left}")


def _values(rng: opcase.Rng, shape: Shape, T: str, mode: str, axis: int, axises: Shape) -> Array:
    """Data whose result varies however many elements are reduced."""
    axes = reduced_axes(len(shape), axis, axises)
    count = max(math.prod(shape[i] for i in axes), 1)
    kind = mode.removeprefix(PREFIX)
    signs = rng.integers(0, 2, shape) * 2 - 1
    draws = rng.uniform(0, 1, shape)
    if kind in ("AND", "OR"):
        # About half the results meet the one element that decides them.
        decides = draws < 0.7 / (count + 0.4)
        truths = signs * rng.uniform(0.1, 2, shape) if T in FLOATS else rng.integers(1, 99, shape)
        return np.where(decides == (kind == "OR"), truths, 0)
    if kind == "MUL" and T in FLOATS:
        return np.asarray(signs * (1 + (draws - 0.5) / math.sqrt(count)))
    if kind == "MUL":
        return np.asarray(signs * np.where(draws < 3 / count, rng.integers(2, 4, shape), 1))
    if T not in FLOATS:
        return rng.integers(-999, 1000, shape)
    if kind == "NORMP":
        return np.where(rng.uniform(0, 1, shape) < 0.2, 0, signs * draws)
    if kind in EXTREMES:
        # An offset for each result: some maxima are negative, and some minima positive.
        offsets = rng.uniform(-2, 2, [1 if i in axes else n for i, n in enumerate(shape)])
        return np.asarray(signs * draws + offsets)
    return np.asarray(signs * draws)


def _extreme(x: Array, axes: Shape, kind: str, nan_prop: str, dtype: str) -> Array:
    largest = kind.startswith("MAX")
    if x.size == 0:
        low, high = (-np.inf, np.inf) if dtype in FLOATS else _integer_range(dtype)
        shape = [1 if i in axes else n for i, n in enumerate(x.shape)]
        return np.full(shape, low if largest else high, x.dtype)
    least, most = (np.minimum, np.maximum) if nan_prop == "PROPAGATE_NAN" else (np.fmin, np.fmax)
    return np.asarray((most if largest else least).reduce(x, axes, keepdims=True))


def _integer_range(dtype: str) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _fold(x: Array, axes: Shape, kind: str, p: float) -> Array:
    count = math.prod(x.shape[i] for i in axes)
    match kind:
        case "ADD":
            y = x.sum(axes)
        case "AVG" if x.dtype.kind == "f":
            y = x.sum(axes) / count
        case "AVG":
            # Taking the remainder off first makes the division truncate toward zero.
            total, divisor = x.sum(axes), max(count, 1)
            y = (total - np.fmod(total, divisor)) // divisor
        case "MUL":
            y = x.prod(axes)
        case "AND" | "OR":
            y = (x.all(axes) if kind == "AND" else x.any(axes)).astype(x.dtype)
        case "NORM1" | "ASUM":
            y = np.abs(x).sum(axes)
        case "SUMSQ":
            y = (x * x).sum(axes)
        case "NORM2":
            y = np.sqrt((x * x).sum(axes))
        case "NORMP" if p == 0:
            y = (x != 0).sum(axes).astype(x.dtype)
        case _:
            y = (np.abs(x) ** p).sum(axes) ** (1 / p)
    return np.asarray(y)


@opcase.op(
    inputs={"x": Tensor("T[*dims]", data=_values, special=[0.0])},
    outputs={
        "y": "T[*result] if is_indices != 'REDUCE_TENSOR_ONLY_INDICES'",
        "indices": "I[*result] if is_indices != 'REDUCE_TENSOR_NO_INDICES'",
    },
    dtypes={"T": (*FLOATS, "int32", "int64", "int8", "uint8", "bool")},
    derived={"I": "'int16' if indices_type == 'BIT16_INDICES' else 'int32'"},
    defaults={"dims": (7, 3, 11), "result": _default_result},
    check=_check,
    hints=["compute_dtype"],
    opt_in=["axises", "is_indices", "nan_prop", "alpha", "beta"],
    work="prod(dims)",
)
def reduce(
    x: Array,
    *,
    spec: opcase.Spec,
    mode: str = "REDUCE_TENSOR_MUL",
    axis: int = 0,
    axises: Shape = (),
    is_indices: str = _NO_INDICES,
    nan_prop: str = "NOT_PROPAGATE_NAN",
    p: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> tuple[Array, Array | None]:
    """y = alpha·r + beta, where r reduces x by `mode` over `axises`, or else over `axis`.

    The axis -1 means every axis. Outputs may keep or drop axes of length 1; `keep_dims` decides
    only where the case gives no shape. Integers truncate and wrap. AND and OR give 0 or 1, and also
    take int8, uint8 and bool. Norms take floats; NORMP with p = 0 counts what is not zero.
    MAX and MIN skip NaN unless `nan_prop` is PROPAGATE_NAN, and of no elements give the type's
    other end. Their indices count along a single axis to the first tie, or with _LAST_INDEX to the
    last, and are not scaled.
    """
    axes, kind = reduced_axes(x.ndim, axis, axises), mode.removeprefix(PREFIX)
    dtype, shape = present(spec, "x").dtype, result_shape(spec)
    y = _extreme(x, axes, kind, nan_prop, dtype) if kind in EXTREMES else _fold(x, axes, kind, p)
    indices = None
    if is_indices != _NO_INDICES:
        (along,) = axes
        ties = (x == y) | (np.isnan(x) & np.isnan(y))
        last = x.shape[along] - 1 - np.flip(ties, along).argmax(along)
        indices = np.reshape(last if kind.endswith("LAST_INDEX") else ties.argmax(along), shape)
    if (alpha, beta) != (1, 0):
        y = alpha * y + beta
    return (y if dtype in FLOATS else y.astype(np.int64).astype(dtype)).reshape(shape), indices
