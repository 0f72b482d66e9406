import numpy as np

from opcase_kernels.common import Array, numpy_kernel


@numpy_kernel("topk", "values", "indices")
def topk(x: Array, *, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Array, Array]:
    rows = x.swapaxes(dim, -1)
    start = rows.shape[-1] - k if largest else 0
    indices = np.zeros((*rows.shape[:-1], 0), np.int64)
    if k:
        indices = np.argpartition(rows, start if largest else k - 1)[..., start : start + k]
    if sorted:
        order = np.argsort(np.take_along_axis(rows, indices, -1))
        indices = np.take_along_axis(indices, order[..., ::-1] if largest else order, -1)
    return np.take_along_axis(rows, indices, -1).swapaxes(dim, -1), indices.swapaxes(dim, -1)
