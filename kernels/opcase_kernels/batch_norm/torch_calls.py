"""PyTorch's batch norm calls as the steps of synchronised batch norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opcase_kernels.common import Record, torch_working


def _tensors(**given: Tensor | None) -> dict[str, Tensor]:
    """The tensors that are present: images with the channel last, the rest in 32 bits or more."""
    return {
        name: tensor.movedim(1, -1) if name in ("x", "dy") else torch_working(tensor)
        for name, tensor in given.items()
        if tensor is not None
    }


def _stats(record: Record, x: Tensor, eps: float) -> None:
    record("sync_batchnorm_stats", _tensors(x=x), params={"eps": eps})


def _gather_stats(
    record: Record,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> None:
    tensors = _tensors(
        mean_all=mean,
        invstd_all=invstd,
        running_mean=running_mean,
        running_var=running_var,
        counts=counts,
    )
    params = {"eps": eps, "momentum": momentum}
    record("sync_batchnorm_gather_stats_with_counts", tensors, params=params)


def _elemt(
    record: Record,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> None:
    if weight is not None or bias is not None:
        weight = torch.ones_like(mean) if weight is None else weight
        bias = torch.zeros_like(mean) if bias is None else bias
    record(
        "sync_batchnorm_elemt", _tensors(x=x, mean=mean, invstd=invstd, weight=weight, bias=bias)
    )


def _backward_reduce(
    record: Record,
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    *needs: bool,
) -> None:
    weight = torch.ones_like(mean) if weight is None else weight
    record(
        "sync_batchnorm_backward_reduce",
        _tensors(dy=dy, x=x, mean=mean, invstd=invstd, weight=weight),
        params={f"needs_input_grad{index}": need for index, need in enumerate(needs)},
    )


def _backward_elemt(record: Record, *tensors: Tensor | None) -> None:
    names = ("dy", "x", "mean", "invstd", "weight", "sum_dy", "sum_dy_xmu", "counts")
    record("sync_batchnorm_backward_elemt_v2", _tensors(**dict(zip(names, tensors, strict=True))))


def _batch_norm(
    record: Record,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    if training or mean is None or variance is None:
        _stats(record, x, eps)
        variance, mean = torch.var_mean(torch_working(x), [0, *range(2, x.ndim)], correction=0)
    _elemt(record, x, weight, bias, mean, torch.rsqrt(torch_working(variance) + eps), eps)


def _batch_norm_backward(
    record: Record,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    training: bool,
    eps: float,
    needs: Sequence[bool],
) -> None:
    if not training:
        return
    _backward_reduce(record, dy, x, mean, invstd, weight, *needs)
    if needs[0]:
        grads, images = (torch_working(tensor).movedim(1, -1).flatten(0, -2) for tensor in (dy, x))
        sums = grads.sum(0), (grads * (images - mean)).sum(0)
        counts = torch.tensor([len(images)], dtype=torch.int32)
        _backward_elemt(record, dy, x, mean, invstd, weight, *sums, counts)


CALLS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _elemt,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elemt,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
}
