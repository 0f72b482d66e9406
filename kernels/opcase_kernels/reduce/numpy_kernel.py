import math
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape, numpy_kernel
from opcase_kernels.reduce.axes import EXTREMES, PREFIX, reduced_axes, result_shape


def _rows(x: Array, axes: Shape) -> Array:
    """One dense row for each result, which NumPy then sums pairwise."""
    others = [i for i in range(x.ndim) if i not in axes]
    shape = [math.prod(x.shape[i] for i in group) for group in (others, axes)]
    return np.ascontiguousarray(x.transpose(*others, *axes).reshape(shape))


def _extremes(rows: Array, kind: str, propagate: bool) -> tuple[Array, Array | None]:
    largest, last = kind.startswith("MAX"), kind.endswith("LAST_INDEX")
    count, length = rows.shape
    is_float = rows.dtype.kind == "f"
    if length == 0:
        high = np.inf if is_float else np.iinfo(rows.dtype).max
        low = -np.inf if is_float else np.iinfo(rows.dtype).min
        return np.full(count, low if largest else high, rows.dtype), None
    ordered = rows[:, ::-1] if last else rows
    find = np.argmax if largest else np.argmin
    found = find(ordered, axis=1)
    if is_float and not propagate:
        # argmax stops at the first NaN: search those rows again, among their numbers.
        for row in np.flatnonzero(np.isnan(ordered[np.arange(count), found])):
            numbers = np.flatnonzero(~np.isnan(ordered[row]))
            if numbers.size:
                found[row] = numbers[find(ordered[row, numbers])]
    return ordered[np.arange(count), found], length - 1 - found if last else found


def _folded(rows: Array, kind: str, p: float) -> Any:
    length = rows.shape[1]
    if kind in ("AND", "OR") or (kind == "NORMP" and p == 0):
        truths = np.count_nonzero(rows, axis=1)
        return {"AND": truths == length, "OR": truths > 0}.get(kind, truths).astype(rows.dtype)
    if kind == "MUL":
        return np.multiply.reduce(rows, axis=1)
    if kind not in ("ADD", "AVG"):
        power = {"SUMSQ": 2, "NORM2": 2, "NORMP": p}.get(kind, 1)
        total = np.add.reduce(np.fabs(rows) ** power, axis=1)
        return total if kind == "SUMSQ" else total ** (1 / power)
    total = np.add.reduce(rows, axis=1)
    if kind == "ADD":
        return total
    return total / length if rows.dtype.kind == "f" else np.sign(total) * (abs(total) // length)


@numpy_kernel("reduce", "y", "indices")
def reduce(
    x: Array,
    *,
    spec: opcase.Spec,
    mode: str,
    axis: int,
    axises: Shape,
    nan_prop: str,
    p: float,
    alpha: float,
    beta: float,
) -> tuple[Array, Array | None]:
    kind, shape = mode.removeprefix(PREFIX), result_shape(spec)
    rows = _rows(x, reduced_axes(x.ndim, axis, axises))
    if kind in EXTREMES:
        y, found = _extremes(rows, kind, nan_prop == "PROPAGATE_NAN")
    else:
        y, found = _folded(rows, kind, p), None
    if alpha != 1 or beta != 0:
        y = y * alpha + beta
        y = y if x.dtype.kind == "f" else y.astype(np.int64)
    return y.reshape(shape), None if found is None else found.reshape(shape)
