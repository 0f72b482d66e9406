import numpy as np

import opcase


@opcase.op(
    inputs={"x": "F[rows, cols]", "weight": "F[cols]"},
    outputs={"y": "F[rows, cols]"},
    dtypes={"F": ["float32", "float16", "bfloat16"]},
    where=["cols > 0"],
)
def scaled_norm(x, weight, *, eps: float = 1e-6):
    """Each row over its root mean square, times a weight for each column."""
    return weight * x / np.sqrt(eps + (x**2).mean(axis=1, keepdims=True))


@opcase.kernel("scaled_norm", backend="mine")
def kernel(x, weight, *, eps):
    wide = x.astype(np.float32)
    scale = (np.einsum("rc,rc->r", wide, wide) / x.shape[1] + eps) ** -0.5
    return (wide * scale[:, None] * weight.astype(np.float32)).astype(x.dtype)
