"""Synchronised batch norm in PyTorch, whose own functions for it have no CPU kernel."""

import torch
from torch import Tensor

import opcase
from opcase_kernels.common import torch_kernel, torch_working


@torch_kernel("sync_batchnorm_stats")
def stats(x: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
    rows = torch_working(x).flatten(0, -2)
    # var_mean would turn an infinite mean into NaN, and var warns about an empty tensor.
    mean = rows.mean(0)
    return mean, torch.rsqrt((rows - mean).square().mean(0) + eps)


@torch_kernel("sync_batchnorm_gather_stats_with_counts")
def gather_stats(
    x: Tensor | None,
    mean_all: Tensor,
    invstd_all: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counts: Tensor,
    *,
    eps: float,
    momentum: float,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
    counts = torch_working(counts)[:, None]
    total = counts.sum()
    mean = (counts * mean_all).sum(0) / total
    squares = (counts * (invstd_all.pow(-2) - eps + (mean_all - mean).square())).sum(0)
    for running, current in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(
                torch.add(torch_working(running) * (1 - momentum), current, alpha=momentum)
            )
    return running_mean, running_var, mean, torch.rsqrt(squares / total + eps)


@torch_kernel("sync_batchnorm_elemt")
def elemt(
    x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    y = (x - mean) * invstd
    return (y if weight is None or bias is None else torch.addcmul(bias, y, weight)).to(x.dtype)


@torch_kernel("sync_batchnorm_backward_reduce")
def backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, *, spec: opcase.Spec
) -> tuple[Tensor | None, ...]:
    sum_dy = torch_working(dy).flatten(0, -2).sum(0)
    sum_dy_xmu = (x - mean).mul_(dy).flatten(0, -2).sum(0)
    results = {
        "sum_dy": sum_dy,
        "sum_dy_xmu": sum_dy_xmu,
        "dweight": sum_dy_xmu * invstd,
        "dbias": sum_dy.clone(),
    }
    return tuple(result if spec[name] else None for name, result in results.items())


@torch_kernel("sync_batch_norm_backward_elemt")
def backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    mean_dy: Tensor,
    mean_dy_xmu: Tensor,
) -> Tensor:
    dx = torch.addcmul(dy - mean_dy, x - mean, invstd.square() * mean_dy_xmu, value=-1)
    return dx.mul_(invstd if weight is None else invstd * weight).to(x.dtype)


@torch_kernel("sync_batchnorm_backward_elemt_v2")
def backward_elemt_v2(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    return backward_elemt(dy, x, mean, invstd, weight, sum_dy / total, sum_dy_xmu / total)
