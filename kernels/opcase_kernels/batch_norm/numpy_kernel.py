"""Synchronised batch norm in NumPy."""

import math

import numpy as np

from opcase_kernels.common import Array, numpy_kernel


def _channel_sums(x: Array) -> Array:
    """Sums in pairs. NumPy would add the rows one by one, and its error grow with their number."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    while len(rows) > 2:
        half = len(rows) // 2
        folded = rows[:half] + rows[half : 2 * half]
        if len(rows) % 2:
            folded[0] += rows[-1]
        rows = folded
    return np.asarray(rows.sum(axis=0))


@numpy_kernel("sync_batchnorm_stats", "mean", "invstd")
def stats(x: Array, *, eps: float) -> tuple[Array, Array]:
    count = math.prod(x.shape[:-1])
    mean = _channel_sums(x) / count
    return mean, (_channel_sums(np.square(x - mean)) / count + eps) ** -0.5


@numpy_kernel(
    "sync_batchnorm_gather_stats_with_counts", "running_mean", "running_var", "mean", "invstd"
)
def gather_stats(
    x: Array | None,
    mean_all: Array,
    invstd_all: Array,
    running_mean: Array | None,
    running_var: Array | None,
    counts: Array,
    *,
    eps: float,
    momentum: float,
) -> tuple[Array | None, Array | None, Array, Array]:
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = _channel_sums(shares * mean_all)
    # The shares add up to 1, so eps need not be taken out and put back.
    padded_variance = _channel_sums(shares * (invstd_all**-2 + np.square(mean_all - mean)))
    if running_mean is not None and running_var is not None:
        unbiased = (padded_variance - eps) * (total / (total - 1))
        running_mean = running_mean * (1 - momentum) + mean * momentum
        running_var = running_var * (1 - momentum) + unbiased * momentum
    return running_mean, running_var, mean, padded_variance**-0.5


@numpy_kernel("sync_batchnorm_elemt", "y")
def elemt(x: Array, mean: Array, invstd: Array, weight: Array | None, bias: Array | None) -> Array:
    y: Array = x - mean
    y *= invstd if weight is None else invstd * weight
    if bias is not None:
        y += bias
    return y


@numpy_kernel("sync_batchnorm_backward_reduce", "sum_dy", "sum_dy_xmu", "dweight", "dbias")
def backward_reduce(
    dy: Array, x: Array, mean: Array, invstd: Array, weight: Array
) -> tuple[Array, Array, Array, Array]:
    products = x - mean
    products *= dy
    sum_dy, sum_dy_xmu = _channel_sums(dy), _channel_sums(products)
    return sum_dy, sum_dy_xmu, invstd * sum_dy_xmu, sum_dy.copy()


@numpy_kernel("sync_batch_norm_backward_elemt", "dx")
def backward_elemt(
    dy: Array,
    x: Array,
    mean: Array,
    invstd: Array,
    weight: Array | None,
    mean_dy: Array,
    mean_dy_xmu: Array,
) -> Array:
    dx: Array = dy - mean_dy
    dx -= (x - mean) * (invstd * invstd * mean_dy_xmu)
    dx *= invstd if weight is None else invstd * weight
    return dx


@numpy_kernel("sync_batchnorm_backward_elemt_v2", "dx")
def backward_elemt_v2(
    dy: Array,
    x: Array,
    mean: Array,
    invstd: Array,
    weight: Array | None,
    sum_dy: Array,
    sum_dy_xmu: Array,
    counts: Array,
) -> Array:
    total = int(counts.sum(dtype=np.int64))
    return backward_elemt(dy, x, mean, invstd, weight, sum_dy / total, sum_dy_xmu / total)
