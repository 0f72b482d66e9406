import math

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Shape


def _broadcast(a_batch: Shape, b_batch: Shape) -> Shape:
    try:
        return np.broadcast_shapes(a_batch, b_batch)
    except ValueError:
        raise opcase.BadParam(
            f"the batch axes of a and b, {list(a_batch)} and {list(b_batch)}, do not broadcast"
        ) from None


@opcase.op(
    inputs={
        "a": "F[*a_batch, K if is_trans_a else M, M if is_trans_a else K]",
        "b": "F[*b_batch, N if is_trans_b else K, K if is_trans_b else N]",
        "c": Tensor(
            "F[*batch, M, N] if use_beta", unread=lambda c, beta: np.full(c.shape, beta == 0)
        ),
    },
    outputs={"d": "F[*batch, M, N]"},
    dtypes={"F": FLOATS},
    derived={"batch": _broadcast},
    defaults={"M": 5, "K": 11, "N": 7, "a_batch": (), "b_batch": lambda a_batch: a_batch},
    # The modes matter only with an activation, or with quantised operands.
    hints=[
        *("compute_type", "allow_tf32", "atomics_allowed", "use_alpha_beta"),
        *("activation_mode", "quant_mode", "cast_mode", "inference_version", "generator_version"),
    ],
    opt_in=["is_trans_a", "is_trans_b", "alpha", "beta"],
    work=lambda batch, M, K, N: 2 * math.prod(batch) * M * K * N,
    portable=True,
)
def matmul(
    a: Array,
    b: Array,
    c: Array | None,
    *,
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Array:
    """d = alpha·a·b + beta·c over the last two axes. The other axes of a and b broadcast.

    `is_trans_a` and `is_trans_b` say that an operand is stored with its last two axes swapped.
    c is present if `use_beta`, and is not read if beta is 0. A fused bias, activation or
    scale is not supported, nor are quantised integer operands.
    """
    d: Array = (a.swapaxes(-1, -2) if is_trans_a else a) @ (b.swapaxes(-1, -2) if is_trans_b else b)
    if alpha != 1:
        d *= alpha
    if c is not None and beta != 0:
        d += beta * c
    return d
