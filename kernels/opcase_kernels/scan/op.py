import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, present

_DIM_IS_AN_AXIS = "-len(dims) <= dim < len(dims)"


@opcase.op(
    inputs={"x": "T[*dims]"},
    outputs={"y": "T[*dims]"},
    dtypes={"T": (*FLOATS, "int32", "int64")},
    defaults={"dims": (5, 37)},
    where=[_DIM_IS_AN_AXIS],
    opt_in=["dim", "exclusive", "reverse"],
    work="prod(dims)",
)
def cumsum(
    x: Array, *, spec: opcase.Spec, dim: int = -1, exclusive: bool = False, reverse: bool = False
) -> Array:
    """y[i] = Σ x[j] over j ≤ i along `dim`; over j ≥ i if `reverse`.

    `exclusive` leaves x[i] out. Integers keep their dtype, and wrap.
    """
    rows = np.moveaxis(x, dim, -1)[..., :: -1 if reverse else 1]
    sums = rows.cumsum(-1)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[..., :1]), sums[..., :-1]], axis=-1)
    y = np.moveaxis(sums[..., :: -1 if reverse else 1], -1, dim)
    return y if x.dtype.kind == "f" else y.astype(present(spec, "x").dtype)


@opcase.op(
    inputs={
        "x": Tensor(
            "F[*dims]",
            data=lambda rng, shape: rng.uniform(-4, 4, shape),
            special=[-np.inf, 200.0, -200.0],
        )
    },
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    defaults={"dims": (37, 5)},
    where=[_DIM_IS_AN_AXIS],
    opt_in=["dim"],
    work="4 * prod(dims)",
)
def logcumsumexp(x: Array, *, dim: int = 0) -> Array:
    """y[i] = ln Σ exp(x[j]) over j ≤ i along `dim`, which must not overflow for large x.

    A run of -inf at the start stays -inf.
    """
    return np.logaddexp.accumulate(x, axis=dim)
