"""The `torch` backend: our guards, then PyTorch's convolution, which picks its own algorithm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

import opcase
from opcase_kernels.common import present, torch_working
from opcase_kernels.convolution import guards
from opcase_kernels.convolution.problem import Problem

_FORWARD = {2: functional.conv2d, 3: functional.conv3d}
_BACKWARD_DATA: dict[int, Any] = {2: grad.conv2d_input, 3: grad.conv3d_input}
_BACKWARD_FILTER: dict[int, Any] = {2: grad.conv2d_weight, 3: grad.conv3d_weight}


@opcase.kernel("convolution_forward", "torch", framework="torch", guards=True)
def forward(
    x: Tensor, w: Tensor, bias: Tensor | None, *, spec: opcase.Spec, **params: Any
) -> Tensor:
    problem = guards.check_forward(spec, params)
    images, filters = _load(spec, "x", x), _load(spec, "w", w)
    if problem.is_empty:
        y = images.new_zeros(problem.y_shape)
    else:
        with _without_tf32():
            convolve = _FORWARD[len(problem.strides)]
            y = convolve(_padded(problem, images), filters, **_arguments(problem))
    if bias is not None:
        y += bias.reshape(-1, *(1,) * len(problem.strides))
    return _store(spec, "y", y.to(x.dtype))


@opcase.kernel("convolution_backward_data", "torch", framework="torch", guards=True)
def backward_data(
    input_sizes: Tensor, w: Tensor, dy: Tensor, *, spec: opcase.Spec, **params: Any
) -> Tensor:
    problem = guards.check_backward_data(input_sizes, spec, params)
    if problem.is_empty:
        return _store(spec, "dx", dy.new_zeros(problem.x_shape))
    sizes, extras = problem.x_shape[2:], _uneven_padding(problem)
    padded = [size + sum(extra) for size, extra in zip(sizes, extras, strict=True)]
    with _without_tf32():
        dx = _BACKWARD_DATA[len(sizes)](
            (*problem.x_shape[:2], *padded),
            _load(spec, "w", w),
            _load(spec, "dy", dy),
            **_arguments(problem),
        )
    for axis, (size, (before, _)) in enumerate(zip(sizes, extras, strict=True), 2):
        dx = dx.narrow(axis, before, size)
    return _store(spec, "dx", dx.to(dy.dtype))


# Some of cuDNN's filter gradients crash on a misaligned tensor.
@opcase.kernel("convolution_backward_filter", "torch", framework="torch", guards=True, alignment=16)
def backward_filter(
    x: Tensor, filter_sizes: Tensor, dy: Tensor, *, spec: opcase.Spec, **params: Any
) -> Tensor:
    problem = guards.check_backward_filter(filter_sizes, spec, params)
    if problem.is_empty:
        return _store(spec, "dw", x.new_zeros(problem.w_shape))
    with _without_tf32():
        dw = _BACKWARD_FILTER[len(problem.strides)](
            _padded(problem, _load(spec, "x", x)),
            problem.w_shape,
            _load(spec, "dy", dy),
            **_arguments(problem),
        )
    return _store(spec, "dw", dw.to(x.dtype))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 operands to TF32 unless told not to."""
    owner, setting, exact = torch.backends.cudnn, "allow_tf32", False
    if hasattr(owner, "conv"):
        # From PyTorch 2.9, reading the older flag raises once a user has set the newer ones.
        owner, setting, exact = owner.conv, "fp32_precision", "ieee"  # type: ignore[assignment]
    before = getattr(owner, setting)
    setattr(owner, setting, exact)
    try:
        yield
    finally:
        setattr(owner, setting, before)


def _arguments(problem: Problem) -> dict[str, Any]:
    return {
        "stride": problem.strides,
        "padding": tuple(map(min, problem.before, problem.after)),
        "dilation": problem.dilations,
        "groups": problem.groups,
    }


def _uneven_padding(problem: Problem) -> list[tuple[int, int]]:
    """What is left of each axis' padding after PyTorch's, which is the same on both sides."""
    sides = zip(problem.before, problem.after, strict=True)
    return [(max(before - after, 0), max(after - before, 0)) for before, after in sides]


def _padded(problem: Problem, images: Tensor) -> Tensor:
    amounts = [amount for sides in reversed(_uneven_padding(problem)) for amount in sides]
    return functional.pad(images, amounts) if any(amounts) else images


def _logical_order(layout: str) -> list[int]:
    """The places of N, C and the spatial axes among a plain layout's letters."""
    return sorted(range(len(layout)), key=lambda axis: {"N": -2, "C": -1}.get(layout[axis], axis))


def _load(spec: opcase.Spec, name: str, stored: Tensor) -> Tensor:
    """In logical order, and as float32 if 16-bit: some of PyTorch's paths sum in 16 bits."""
    tensor = present(spec, name)
    if tensor.storage_shape == tensor.shape:
        logical = stored.permute(_logical_order(tensor.layout))
    else:
        logical = stored.movedim(4, 2).flatten(1, 2)[:, : tensor.shape[1]]
    if logical.shape[1] == 1:
        # On the CPU, PyTorch 2.13 gets one output column wrong if one channel is stored last.
        logical = logical.clone(memory_format=torch.contiguous_format)
    return torch_working(logical)


def _store(spec: opcase.Spec, name: str, logical: Tensor) -> Tensor:
    tensor = present(spec, name)
    if tensor.storage_shape == tensor.shape:
        return logical.movedim(
            list(range(logical.ndim)), _logical_order(tensor.layout)
        ).contiguous()
    batch, blocks, height, width, block = tensor.storage_shape
    padded = logical.new_zeros(batch, blocks * block, height, width)
    padded[:, : tensor.shape[1]] = logical
    return padded.reshape(batch, blocks, block, height, width).movedim(2, 4).contiguous()
