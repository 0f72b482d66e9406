import numpy as np

from opcase_kernels.common import Array, numpy_kernel


def _scan(combine: np.ufunc, x: Array) -> Array:
    """A pairwise scan of the first axis. A sequential one stalls on long axes in float32."""
    y = x.copy()
    if len(x) > 1:
        y[1::2] = _scan(combine, combine(x[:-1:2], x[1::2]))
        y[2::2] = combine(y[1:-1:2], x[2::2])
    return y


@numpy_kernel("cumsum", "y")
def cumsum(x: Array, *, dim: int, exclusive: bool, reverse: bool) -> Array:
    y = np.zeros(x.shape, x.dtype)
    source, target = (array.swapaxes(0, dim)[:: -1 if reverse else 1] for array in (x, y))
    if exclusive:
        source, target = source[:-1], target[1:]
    target[...] = _scan(np.add, source)
    return y


@numpy_kernel("logcumsumexp", "y")
def logcumsumexp(x: Array, *, dim: int) -> Array:
    return _scan(np.logaddexp, x.swapaxes(0, dim)).swapaxes(0, dim)
