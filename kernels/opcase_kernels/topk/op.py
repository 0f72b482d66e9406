from collections.abc import Mapping

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Shape

Outputs = Mapping[str, Array]


def _top_shape(dims: Shape, dim: int, k: int) -> Shape:
    shape = list(dims)
    shape[dim] = k
    return tuple(shape)


def _equal(first: Array, second: Array) -> Array:
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def _are_top(values: Array, top: Array, dim: int, in_order: bool) -> Array:
    if in_order:
        return _equal(values, top)
    # Without an order, no single element of a wrong row is to blame.
    rows = _equal(np.sort(values, dim), np.sort(top, dim)).all(dim, keepdims=True)
    return np.broadcast_to(rows, values.shape)


def _are_distinct(indices: Array, dim: int) -> Array:
    order = np.argsort(indices, dim)
    ranked = np.take_along_axis(indices, order, dim)
    before, after = np.diff(ranked, axis=dim, prepend=-1), np.diff(ranked, axis=dim, append=-1)
    distinct = np.empty(indices.shape, bool)
    np.put_along_axis(distinct, order, (before != 0) & (after != 0), dim)
    return distinct


def _right_values(out: Outputs, expected: Outputs, dim: int, sorted: bool) -> Array:
    return _are_top(out["values"], expected["values"], dim, sorted)


def _right_indices(x: Array, out: Outputs, expected: Outputs, dim: int, sorted: bool) -> Array:
    indices = out["indices"]
    inside = (indices >= 0) & (indices < x.shape[dim])
    picked = np.take_along_axis(x, np.where(inside, indices, 0), dim)
    right = inside & _are_distinct(indices, dim) & _are_top(picked, expected["values"], dim, sorted)
    return np.asarray(right if sorted else right & _equal(picked, out["values"]))


@opcase.op(
    inputs={
        "x": Tensor(
            "T[*dims]",
            data=lambda rng, shape, T: rng.normal(0, 1 if T in FLOATS else 1000, shape),
            special=[-np.inf, 2.0],
        )
    },
    outputs={
        "values": Tensor("T[*top]", accept=_right_values),
        "indices": Tensor("int64[*top]", accept=_right_indices),
    },
    dtypes={"T": (*FLOATS, "int32", "int64")},
    derived={"top": _top_shape},
    defaults={"dims": (5, 37)},
    where=["-len(dims) <= dim < len(dims)", "0 <= k <= dims[dim]"],
    opt_in=["dim", "largest"],
    work="prod(dims)",
)
def topk(
    x: Array, *, k: int = 3, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """The k largest, or smallest, elements along `dim`, exactly, and their distinct indices.

    The most extreme comes first; if not `sorted`, any order passes. Among equal elements, any
    choice and any order passes. NaN counts as larger than every number.
    """
    order = np.argsort(x, dim, kind="stable")
    indices = np.take(np.flip(order, dim) if largest else order, np.arange(k), dim)
    return np.take_along_axis(x, indices, dim), indices
