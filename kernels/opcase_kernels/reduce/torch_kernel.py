import math

import torch
from torch import Tensor

import opcase
from opcase_kernels.common import Shape, torch_kernel, torch_working
from opcase_kernels.reduce.axes import EXTREMES, PREFIX, reduced_axes, result_shape


def _extremes(x: Tensor, axes: Shape, kind: str, propagate: bool) -> Tensor:
    largest = kind.startswith("MAX")
    if x.is_floating_point():
        worst = -math.inf if largest else math.inf
    else:
        worst = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
    if x.numel() == 0:
        return x.new_full(x.sum(axes, keepdim=True).shape, worst)
    find = torch.amax if largest else torch.amin
    if propagate or not x.is_floating_point():
        return find(x, axes, keepdim=True)
    best = find(x.masked_fill(x.isnan(), worst), axes, keepdim=True)
    return best.masked_fill(x.isnan().all(axes, keepdim=True), math.nan)


def _indices(x: Tensor, best: Tensor, axis: int, last: bool) -> Tensor:
    ties = torch.where(best.isnan(), x.isnan(), x == best).to(torch.uint8)
    return x.shape[axis] - 1 - ties.flip(axis).argmax(axis) if last else ties.argmax(axis)


def _folded(x: Tensor, axes: Shape, kind: str, p: float) -> Tensor:
    match kind:
        case "ADD":
            return x.sum(axes)
        case "AVG" if x.is_floating_point():
            return x.mean(axes)
        case "AVG":
            return x.sum(axes).div(math.prod(x.shape[i] for i in axes) or 1, rounding_mode="trunc")
        case "MUL":
            return x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1).prod(0)
        case "AND" | "OR":
            return (x.all(axes) if kind == "AND" else x.any(axes)).to(x.dtype)
        case "SUMSQ":
            return x.square().sum(axes)
    norm: Tensor = torch.linalg.vector_norm(x, {"NORM2": 2, "NORMP": p}.get(kind, 1), axes)
    return norm


@torch_kernel("reduce")
def reduce(
    x: Tensor,
    *,
    spec: opcase.Spec,
    mode: str,
    axis: int,
    axises: Shape,
    nan_prop: str,
    p: float,
    alpha: float,
    beta: float,
) -> tuple[Tensor | None, Tensor | None]:
    kind, shape, dtype = mode.removeprefix(PREFIX), result_shape(spec), x.dtype
    x = torch_working(x if x.dim() else x[None])
    axes = reduced_axes(x.dim(), axis, axises)
    if kind in EXTREMES:
        y = _extremes(x, axes, kind, nan_prop == "PROPAGATE_NAN")
    else:
        y = _folded(x, axes, kind, p)
    indices = None
    if wanted := spec["indices"]:
        found = _indices(x, y, axes[0], kind.endswith("LAST_INDEX"))
        indices = found.to(getattr(torch, wanted.dtype)).reshape(shape)
    if alpha != 1 or beta != 0:
        y = y * alpha + beta if x.is_floating_point() else (y.double() * alpha + beta).long()
    return y.to(dtype).reshape(shape) if spec["y"] else None, indices
