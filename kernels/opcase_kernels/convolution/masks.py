"""Inputs that a convolution does not read, and outputs that have no one right value.

Some kernels multiply by the padding's zeros and others skip them. The two differ where the other
factor is not finite, and neither is wrong.
"""

import math

import numpy as np

from opcase_kernels.common import Array, Outputs, Shape
from opcase_kernels.convolution.windows import Axis, flat_reads, spatial_axes


def between_windows(
    N: int, C: int, I: Shape, R: Shape, stride: Shape, dilation: Shape, pad: Shape, pad_mode: str
) -> Array:
    skipped = np.ones(math.prod(I) + 1, bool)
    for read in flat_reads(spatial_axes(I, R, stride, dilation, pad, pad_mode)):
        skipped[read] = False
    return np.broadcast_to(skipped[:-1].reshape(I), (N, C, *I))


def weight_on_padding(
    w: Array, I: Shape, O: Shape, stride: Shape, dilation: Shape, pad: Shape, pad_mode: str
) -> Array:
    non_finite = ~np.isfinite(w).all(axis=1)
    if not non_finite.any():
        return np.array(False)
    outside = _outside(spatial_axes(I, w.shape[2:], stride, dilation, pad, pad_mode))
    met: Array = non_finite.reshape(len(w), -1) @ outside
    return met.reshape(1, len(w), *O)


def gradient_on_padding(
    dy: Array, I: Shape, R: Shape, stride: Shape, dilation: Shape, pad: Shape, pad_mode: str
) -> Array:
    non_finite = ~np.isfinite(dy).all(axis=0)
    if not non_finite.any() or 0 in R:
        return np.array(False)
    outside = _outside(spatial_axes(I, R, stride, dilation, pad, pad_mode))
    met: Array = non_finite.reshape(dy.shape[1], -1) @ outside.T
    return met.reshape(dy.shape[1], 1, *R)


def weight_on_inserted_zeros(w: Array, group_count: int, out: Outputs) -> Array:
    """A data gradient may be a forward pass over dy, with zeros around and between its values."""
    by_group = w.reshape(group_count, len(w) // group_count, w.shape[1], math.prod(w.shape[2:]))
    non_finite = ~np.isfinite(by_group).all(axis=(1, 3))
    spoiled: Array = np.isnan(out["dx"]) & non_finite.reshape(-1, *(1,) * (w.ndim - 2))
    return spoiled


def _outside(axes: list[Axis]) -> Array:
    """For each tap and output position, whether it reads padding."""
    outside: Array = np.stack(list(flat_reads(axes))) == math.prod(axis.size for axis in axes)
    return outside
