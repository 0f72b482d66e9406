"""A convolution that has passed the guards, as the kernels' paths see it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from opcase_kernels.common import Shape

# An ellipsis, then an index for each spatial axis.
Region: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Problem:
    """Shapes are logical, and the other tuples have one entry for each spatial axis."""

    x_shape: Shape
    w_shape: Shape
    y_shape: Shape
    groups: int
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    data_format: str
    dtype: str

    @property
    def is_empty(self) -> bool:
        """Whether there is no product to sum, so that the result is all zeros."""
        return 0 in (*self.x_shape, *self.w_shape, *self.y_shape)

    def grouped(self, shape: Shape) -> Shape:
        """An image's shape with its channels split: [n, group, channel, ...]."""
        return (shape[0], self.groups, shape[1] // self.groups, *shape[2:])

    @property
    def grouped_filter(self) -> Shape:
        """The filter's shape as [group, output channel, input channel, ...]."""
        return (self.groups, self.w_shape[0] // self.groups, *self.w_shape[1:])

    def overlaps(self) -> Iterator[tuple[Region, Region, Region]]:
        """Each tap that meets the input, with the outputs where it does and what it reads there."""
        by_axis = [list(self._overlaps_along(axis)) for axis in range(len(self.strides))]
        for combination in itertools.product(*by_axis):
            tap, outputs, inputs = zip(*combination, strict=True)
            yield (..., *tap), (..., *outputs), (..., *inputs)

    def _overlaps_along(self, axis: int) -> Iterator[tuple[int, slice, slice]]:
        stride = self.strides[axis]
        for tap in range(self.w_shape[2 + axis]):
            offset = tap * self.dilations[axis] - self.before[axis]
            first = max(-(offset // stride), 0)
            last = min((self.x_shape[2 + axis] - 1 - offset) // stride, self.y_shape[2 + axis] - 1)
            if first <= last:
                read = slice(first * stride + offset, last * stride + offset + 1, stride)
                yield tap, slice(first, last + 1), read
