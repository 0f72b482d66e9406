"""Signatures and references of the six steps of synchronised batch norm."""

from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array, Inputs, Shape

_IMAGE = "F[N, *spatial, C]"
_SIZE = "N * prod(spatial) * C"


def _channels_last(spec: opcase.Spec) -> None:
    for name in ("x", "y", "dy", "dx"):
        tensor = spec.get(name)
        if tensor and tensor.layout != "ARRAY" and not tensor.layout.endswith("C"):
            raise opcase.BadParam(f"{name} has the layout {tensor.layout}, but C must come last")


def _positive(rng: opcase.Rng, shape: Shape) -> Array:
    return rng.uniform(0.5, 2, shape)


def _counts(rng: opcase.Rng, shape: Shape) -> Array:
    """Small and unequal, so that the weights and the factor T / (T - 1) show."""
    return rng.integers(2, 12, shape)


def _positions(x: Array) -> Shape:
    return tuple(range(x.ndim - 1))


_SHARED: dict[str, Any] = {
    "dtypes": {"F": FLOATS},
    "derived": {"S": lambda F: "float64" if F == "float64" else "float32"},
    "check": _channels_last,
}


@opcase.op(
    **_SHARED,
    inputs={"x": _IMAGE},
    outputs={"mean": "S[C]", "invstd": "S[C]"},
    defaults={"eps": 1e-5},
    where=["N * prod(spatial) > 0", "eps >= 0"],
    hints=["momentum"],
    work=f"4 * {_SIZE}",
)
def sync_batchnorm_stats(x: Array, *, eps: float) -> tuple[Array, Array]:
    """The mean of each channel, and invstd = 1 / √(variance + eps) with the biased variance.

    The channel is the last axis, and needs at least one position. eps is 1e-5 unless given.
    """
    return x.mean(_positions(x)), 1 / np.sqrt(x.var(_positions(x)) + eps)


_RUNNING = "R[C] if running_mean.present"


@opcase.op(
    inputs={
        "x": Tensor(f"{_IMAGE}?", unread=lambda x: np.ones(x.shape, bool)),
        "mean_all": "S[K, C]",
        "invstd_all": Tensor(
            "S[K, C]", data=lambda rng, shape, eps: 1 / np.sqrt(_positive(rng, shape) + eps)
        ),
        "running_mean": "R[C]?",
        "running_var": Tensor(_RUNNING, data=_positive),
        "counts": Tensor("R[K]", data=_counts),
    },
    outputs={"running_mean": _RUNNING, "running_var": _RUNNING, "mean": "S[C]", "invstd": "S[C]"},
    dtypes={"F": FLOATS, "R": FLOATS},
    derived={"S": lambda R: "float64" if R == "float64" else "float32"},
    defaults={"eps": 1e-5},
    where=["K > 0", "eps >= 0"],
    check=_channels_last,
    work="9 * K * C",
)
def sync_batchnorm_gather_stats_with_counts(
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
    """Merges the statistics of K devices, which saw `counts` positions, T in all. x is not read.

    mean is the count-weighted mean of mean_all, and the variance V that of
    1 / invstd_all² - eps + (mean_all - mean)². Then invstd = 1 / √(V + eps).
    The running pair moves, in place, by the share `momentum` toward mean and V T / (T - 1).
    """
    total = counts.sum()
    mean = counts @ mean_all / total
    variance = counts @ (1 / invstd_all**2 - eps + (mean_all - mean) ** 2) / total
    if running_mean is not None and running_var is not None:
        running_mean = (1 - momentum) * running_mean + momentum * mean
        running_var = (1 - momentum) * running_var + momentum * variance * total / (total - 1)
    return running_mean, running_var, mean, 1 / np.sqrt(variance + eps)


_STATS: Inputs = {"mean": "S[C]", "invstd": Tensor("S[C]", data=_positive)}


@opcase.op(
    **_SHARED,
    inputs={"x": _IMAGE, **_STATS, "weight": "S[C]?", "bias": "S[C] if weight.present"},
    outputs={"y": _IMAGE},
    work=f"3 * {_SIZE}",
)
def sync_batchnorm_elemt(
    x: Array, mean: Array, invstd: Array, weight: Array | None, bias: Array | None
) -> Array:
    """y = (x - mean) invstd weight + bias, with the channel last.

    weight and bias come together or not at all.
    """
    y = (x - mean) * invstd
    return np.asarray(y if weight is None or bias is None else y * weight + bias)


_BACKWARD = {"dy": _IMAGE, "x": _IMAGE, **_STATS}


@opcase.op(
    **_SHARED,
    inputs={**_BACKWARD, "weight": Tensor("S[C]", unread=lambda C: np.ones(C, bool))},
    outputs={
        "sum_dy": "S[C] if needs_input_grad0",
        "sum_dy_xmu": "S[C] if needs_input_grad0",
        "dweight": "S[C] if needs_input_grad1",
        "dbias": "S[C] if needs_input_grad2",
    },
    where=["needs_input_grad0 or needs_input_grad1 or needs_input_grad2"],
    forward="sync_batchnorm_elemt",
    gradients={"dy": "y", "dweight": "weight", "dbias": "bias"},
    work=f"4 * {_SIZE}",
)
def sync_batchnorm_backward_reduce(
    dy: Array, x: Array, mean: Array, invstd: Array, weight: Array
) -> tuple[Array, Array, Array, Array]:
    """Over each channel: sum_dy = dbias = Σ dy, sum_dy_xmu = Σ dy (x - mean), and
    dweight = invstd sum_dy_xmu.

    The channel is the last axis. weight is not read. At least one output must be asked for.
    """
    x -= mean
    x *= dy
    sum_dy, sum_dy_xmu = dy.sum(_positions(x)), x.sum(_positions(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.copy()


@opcase.op(
    **_SHARED,
    inputs={**_BACKWARD, "weight": "S[C]?", "mean_dy": "S[C]", "mean_dy_xmu": "S[C]"},
    outputs={"dx": _IMAGE},
    work=f"5 * {_SIZE}",
)
def sync_batch_norm_backward_elemt(
    dy: Array,
    x: Array,
    mean: Array,
    invstd: Array,
    weight: Array | None,
    mean_dy: Array,
    mean_dy_xmu: Array,
) -> Array:
    """dx = (dy - mean_dy - (x - mean) invstd² mean_dy_xmu) invstd weight, with the channel last.

    That is the gradient through the statistics too. mean_dy and mean_dy_xmu are the sums of
    sync_batchnorm_backward_reduce over all devices, divided by the number of positions.
    """
    dx = (dy - mean_dy - (x - mean) * invstd**2 * mean_dy_xmu) * invstd
    return np.asarray(dx if weight is None else dx * weight)


def _sums(rng: opcase.Rng, shape: Shape, K: int) -> Array:
    """As large as the counts, or their share of dx would vanish."""
    return rng.uniform(-6 * K, 6 * K, shape)


@opcase.op(
    dtypes={"F": FLOATS, "I": ["int32", "int64"]},
    derived=_SHARED["derived"],
    check=_channels_last,
    inputs={
        **_BACKWARD,
        "weight": "S[C]?",
        "sum_dy": Tensor("S[C]", data=_sums),
        "sum_dy_xmu": Tensor("S[C]", data=_sums),
        "counts": Tensor("I[K]", data=_counts),
    },
    outputs={"dx": _IMAGE},
    where=["K > 0"],
    work=f"5 * {_SIZE}",
)
def sync_batchnorm_backward_elemt_v2(
    dy: Array,
    x: Array,
    mean: Array,
    invstd: Array,
    weight: Array | None,
    sum_dy: Array,
    sum_dy_xmu: Array,
    counts: Array,
) -> Array:
    """sync_batch_norm_backward_elemt with mean_dy = sum_dy / T and mean_dy_xmu = sum_dy_xmu / T.

    T is the sum of `counts`, one for each of K devices; the size of x does not enter.
    """
    total = int(counts.sum())
    return sync_batch_norm_backward_elemt(
        dy, x, mean, invstd, weight, sum_dy / total, sum_dy_xmu / total
    )
