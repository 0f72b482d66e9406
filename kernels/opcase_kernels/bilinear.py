"""Bilinear samples of a map. Coordinates are (Y, X), with pixel centres on whole numbers."""

from typing import Any, NamedTuple

import numpy as np

import opcase
from opcase_kernels.common import Array, Shape
from opcase_kernels.gathering import Sparse


class Taps(NamedTuple):
    """Along one axis: the two pixels of each sample, their weights, and whether they count."""

    pixels: Array
    weights: Array
    counts: Array

    @property
    def slope(self) -> "Taps":
        """The derivative by the coordinate. At a whole number it is that to the right."""
        ones = np.ones_like(self.weights[0])
        return self._replace(weights=np.stack([-ones, ones]))


def zero_padded(at: Array, length: Any) -> Taps:
    """A pixel outside the map is 0."""
    if not np.isfinite(at).all():
        raise opcase.BadParam("a sample's coordinate is not finite")
    low = np.floor(np.clip(np.asarray(at), -2, length)).astype(np.int64)
    pixels, share = np.stack([low, low + 1]), at - low.astype(at.dtype)
    counts = (pixels >= 0) & (pixels < length) & np.asarray(at > -1)
    return Taps(pixels, np.stack([1 - share, share]), counts)


def clamped(at: Array, length: int) -> Taps:
    """The edge extends to -1 and to the length, inclusive. A sample beyond is 0."""
    pixels, weights, _ = zero_padded(np.clip(at, 0, length - 1), length)
    counts = np.asarray((at >= -1) & (at <= length)) & (length > 0)
    return Taps(np.minimum(pixels, length - 1), weights, np.stack([counts, counts]))


def gap_to_edge(Y: Array, X: Array, H: int, W: int) -> Array:
    """How far a clamped sample is from jumping to 0."""
    return np.asarray(np.abs([Y + 1, Y - H, X + 1, X - W]).min(0))


class Samples(NamedTuple):
    """Points in maps whose pixel (i, j) is row first + (i * width + j) * step of a tensor."""

    rows: Taps
    columns: Taps
    width: Any
    first: Any
    step: int = 1

    def matrix(self, targets: Any = None, scale: Any = 1) -> Sparse:
        """It adds each sample, times `scale`, to its target: by default a row of its own."""
        rows, columns = self.rows, self.columns
        kept = rows.counts[:, None] & columns.counts
        if targets is None:
            targets = np.arange(kept[0, 0].size).reshape(kept.shape[2:])
        pixels = self.first + (rows.pixels[:, None] * self.width + columns.pixels) * self.step
        parts = targets, pixels, rows.weights[:, None] * columns.weights * scale
        return Sparse(*(np.broadcast_to(a, kept.shape, subok=True)[kept] for a in parts))

    def of(self, x: Array) -> Array:
        """With the samples' axes, and then the last of x."""
        shape = np.broadcast_shapes(self.rows.pixels.shape, self.columns.pixels.shape)[1:]
        return self.matrix().times(x, (*shape, x.shape[-1]))

    def slopes(self, x: Array, dy: Array) -> tuple[Array, Array]:
        """The gradients of each sample's Y and X, given that of its values."""
        by_row = self._replace(rows=self.rows.slope).of(x)
        by_column = self._replace(columns=self.columns.slope).of(x)
        return (by_row * dy).sum(-1), (by_column * dy).sum(-1)


def clamped_samples(
    Y: Array, X: Array, image: Any, shape: Shape, part: Any = 0, parts: int = 1
) -> Samples:
    """In the images of an NHWC tensor. Each reads one `part` of the channels, of so many."""
    H, W = shape[1:3]
    return Samples(clamped(Y, H), clamped(X, W), W, image * H * W * parts + part, parts)
