import numpy as np

from opcase_kernels.common import Array, numpy_kernel


@numpy_kernel("matmul", "d")
def matmul(
    a: Array,
    b: Array,
    c: Array | None,
    *,
    is_trans_a: bool,
    is_trans_b: bool,
    alpha: float,
    beta: float,
) -> Array:
    if is_trans_a:
        a = np.moveaxis(a, -1, -2)
    if is_trans_b:
        b = np.moveaxis(b, -1, -2)
    d: Array = np.matmul(a, b)
    if alpha != 1:
        np.multiply(d, alpha, out=d)
    if c is not None and beta != 0:
        np.add(d, c if beta == 1 else c * beta, out=d)
    return d
