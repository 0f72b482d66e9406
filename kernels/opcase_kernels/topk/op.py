import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Outputs, Shape


def _top_shape(dims: Shape, dim: int, k: int) -> Shape:
    shape = list(dims)
    shape[dim] = k
    return tuple(shape)


def _equal(first: Array, second: Array) -> Array:
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def _right_values(out: Outputs, expected: Outputs, dim: int, sorted: bool) -> Array:
    values, top = out["values"], expected["values"]
    if sorted:
        return _equal(values, top)
    # Without an order, no single element of a wrong row is to blame.
    return np.asarray(_equal(np.sort(values, dim), np.sort(top, dim)).all(dim, keepdims=True))


def _right_indices(x: Array, out: Outputs, dim: int, largest: bool, sorted: bool) -> Array:
    right = opcase.is_top_k(x, out["indices"], axis=dim, largest=largest, ordered=sorted)
    if sorted:
        return right
    picked = np.take_along_axis(x, np.where(right, out["indices"], 0), dim)
    return np.asarray(right & _equal(picked, out["values"]))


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
