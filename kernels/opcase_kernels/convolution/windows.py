"""Which input position each output position and filter tap read, as the references define it."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape


@dataclass(frozen=True)
class Axis:
    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    outputs: int

    def positions(self, tap: int, xp: Any = np) -> Array:
        """What a tap reads at each output position. The position `size` stands for padding."""
        read = xp.arange(self.outputs) * self.stride + tap * self.dilation - self.before
        positions: Array = xp.where((read >= 0) & (read < self.size), read, self.size)
        return positions

    def inside(self, tap: int) -> tuple[slice, slice]:
        """The output positions at which a tap reads no padding, and what it reads there."""
        start = tap * self.dilation - self.before
        reads = range(start, start + self.outputs * self.stride, self.stride)
        first, end = bisect_left(reads, 0), bisect_left(reads, self.size)
        if first == end:
            return slice(0), slice(0)
        return slice(first, end), slice(reads[first], reads[end - 1] + 1, self.stride)


def spatial_axes(
    I: Shape, R: Shape, stride: Shape, dilation: Shape, pad: Shape, pad_mode: str
) -> list[Axis]:
    """The geometry of each spatial axis. Raises BadParam where there is none."""
    rank = len(I)
    if rank not in (2, 3):
        raise opcase.BadParam(f"the input must be rank 4 or 5 but is rank {rank + 2}")
    if len(R) != rank:
        raise opcase.BadParam(f"the filter must be rank {rank + 2} but is rank {len(R) + 2}")
    strides, dilations = _steps("stride", stride, rank), _steps("dilation", dilation, rank)
    pads = _pads(pad, pad_mode, rank)
    axes = []
    for size, taps, step, gap, (before, after) in zip(I, R, strides, dilations, pads, strict=True):
        reach = (taps - 1) * gap + 1
        if pad_mode == "PAD_SAME":
            outputs = -(-size // step)
            before = max((outputs - 1) * step + reach - size, 0) // 2
        else:
            # TensorFlow rounds toward zero, so a filter may overhang by less than two strides.
            padded = before + size + after
            if padded - reach + step <= -step:
                raise opcase.BadParam(
                    f"the output size would be negative: a filter reaches over {reach} of {padded}"
                )
            outputs = max((padded - reach + step) // step, 0)
        axes.append(Axis(size, taps, step, gap, before, outputs))
    return axes


def _steps(name: str, values: Shape, rank: int) -> Shape:
    if len(values) not in (0, rank):
        raise opcase.BadParam(f"{name} must have {rank} values but has {len(values)}")
    if any(value < 1 for value in values):
        raise opcase.BadParam(f"{name} must be positive but is {list(values)}")
    return values or (1,) * rank


def _pads(pad: Shape, pad_mode: str, rank: int) -> list[tuple[int, int]]:
    if len(pad) not in (0, rank, 2 * rank):
        raise opcase.BadParam(f"pad must have {rank} or {2 * rank} values but has {len(pad)}")
    if any(value < 0 for value in pad):
        raise opcase.BadParam(f"pad must not be negative but is {list(pad)}")
    if any(pad) and pad_mode != "PAD_EXPLICIT":
        raise opcase.BadParam(f"pad must be zero with {pad_mode} but is {list(pad)}")
    if len(pad) == 2 * rank:
        return list(zip(pad[::2], pad[1::2], strict=True))
    return [(value, value) for value in pad or (0,) * rank]


def flat_reads(axes: list[Axis], xp: Any = np) -> Iterator[Array]:
    """For each tap, the input position that each output position reads, all in row-major order.

    The position after the last stands for padding. `xp` is the namespace of the arrays.
    """
    sizes = tuple(axis.size for axis in axes)
    places = math.prod(sizes)
    numbered = xp.full(tuple(size + 1 for size in sizes), places)
    numbered[(slice(-1),) * len(axes)] = xp.arange(places).reshape(sizes)
    # Each lies along its own axis, so that together they index a grid.
    by_axis = (
        [axis.positions(tap, xp).reshape(axis.outputs, *(1,) * later) for tap in range(axis.taps)]
        for later, axis in zip(reversed(range(len(axes))), axes, strict=True)
    )
    for positions in itertools.product(*by_axis):
        yield numbered[positions].ravel()


def inside_reads(axes: list[Axis]) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each tap in row-major order, `Axis.inside` along all the axes."""
    by_axis = ([axis.inside(tap) for tap in range(axis.taps)] for axis in axes)
    for pairs in itertools.product(*by_axis):
        outputs, inputs = zip(*pairs, strict=True)
        yield outputs, inputs
