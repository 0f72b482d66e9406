"""Signatures and references of the ops that only move values."""

import math
from typing import Any

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Shape, present
from opcase_kernels.declaring import floats, gradient_of
from opcase_kernels.gathering import check_indices
from opcase_kernels.regions import nhwc


def _copying(*rules: str, **defaults: Any) -> dict[str, Any]:
    return floats(*rules, **defaults) | {"copies": True}


_IMAGE = Tensor("F[1, C, H, W]", layout="NCHW")


@opcase.op(
    inputs={
        "x": _IMAGE,
        "rows": Tensor("int32[M]", data=lambda rng, M, H: rng.integers(-1, H + 1, M)),
        "cols": Tensor("int32[M]", data=lambda rng, M, W: rng.integers(-1, W + 1, M)),
    },
    outputs={"y": "F[C * kernel_h * kernel_w, M]"},
    **_copying("min(C, H, W, kernel_h, kernel_w) > 0"),
)
def masked_im2col_forward(
    x: Array, rows: Array, cols: Array, *, kernel_h: int, kernel_w: int, pad_h: int, pad_w: int
) -> Array:
    """Column m is the window of x from (rows[m] - pad_h, cols[m] - pad_w), with 0 outside.

    It is the first half of mmcv's masked_conv2d.
    """
    _, C, H, W = x.shape
    i = rows - pad_h + np.arange(kernel_h)[:, None, None]
    j = cols - pad_w + np.arange(kernel_w)[:, None]
    windows = np.where((i >= 0) & (i < H) & (j >= 0) & (j < W), x[0][:, i % H, j % W], 0)
    return windows.reshape(C * kernel_h * kernel_w, len(rows))


def _pixels(M: int, H: int, W: int) -> Array:
    return opcase.Rng("pixels", M).permutation(H * W)[:M]


@opcase.op(
    inputs={
        "y": "F[C, M]",
        "rows": Tensor("int32[M]", data=lambda M, H, W: _pixels(M, H, W) // W),
        "cols": Tensor("int32[M]", data=lambda M, H, W: _pixels(M, H, W) % W),
    },
    outputs={"x": _IMAGE},
    **_copying("min(C, H, W) > 0", "M <= H * W"),
)
def masked_col2im_forward(y: Array, rows: Array, cols: Array, *, spec: opcase.Spec) -> Array:
    """Zeros, but for column m of y at the pixel (rows[m], cols[m]). Those must be distinct.

    It is the second half of mmcv's masked_conv2d, and writes the zeros too.
    """
    x = np.zeros(present(spec, "x").shape, y.dtype)
    check_indices("rows", rows, x.shape[2])
    check_indices("cols", cols, x.shape[3])
    if np.unique(rows * x.shape[3] + cols).size < rows.size:
        raise opcase.BadParam("rows and cols name a pixel twice")
    x[0][:, rows, cols] = y
    return x


def _pointers(H: int, W: int, h_mask: int, w_mask: int, psa_type: int) -> tuple[Any, Any]:
    """The entries of the masks that point into the map, and their places in the result."""
    axes = []
    for size, mask in ((H, h_mask), (W, w_mask)):
        targets = np.arange(size)[:, None] + np.arange(mask) - (mask - 1) // 2
        pixels, entries = np.nonzero((targets >= 0) & (targets < size))
        axes.append(np.array([pixels, entries, targets[pixels, entries]]))
    (i, a, p), (j, b, q) = axes[0][..., None], axes[1]
    return (..., i, j, a, b), (..., p, q, i, j) if psa_type else (..., i, j, p, q)


_MASKS, _ATTENTION = nhwc("F[N, H, W, h_mask * w_mask]"), nhwc("F[N, H, W, H * W]")
_PSA = _copying("psa_type in (0, 1)", "min(h_mask, w_mask) >= 0", N=2, H=3, W=5, h_mask=3, w_mask=4)


@opcase.op(inputs={"x": _MASKS}, outputs={"y": _ATTENTION}, **_PSA)
def psamask_forward(x: Array, *, h_mask: int, w_mask: int, psa_type: int) -> Array:
    """Lays each pixel's mask over the map, with entry (mask - 1) // 2 on that pixel, and 0 around.

    psa_type 1 transposes the result as a matrix of pixels. It is mmcv's PSAMask, channels last.
    """
    N, H, W, _ = x.shape
    entries, places = _pointers(H, W, h_mask, w_mask, psa_type)
    y = np.zeros((N, H, W, H, W), x.dtype)
    y[places] = x.reshape(N, H, W, h_mask, w_mask)[entries]
    return y.reshape(N, H, W, H * W)


@opcase.op(
    inputs={"dy": _ATTENTION}, outputs={"dx": _MASKS}, **_PSA, **gradient_of("psamask_forward")
)
def psamask_backward(dy: Array, *, h_mask: int, w_mask: int, psa_type: int) -> Array:
    """The gradient of psamask_forward, as in mmcv but with channels last."""
    N, H, W, _ = dy.shape
    entries, places = _pointers(H, W, h_mask, w_mask, psa_type)
    dx = np.zeros((N, H, W, h_mask, w_mask), dy.dtype)
    dx[entries] = dy.reshape(N, H, W, H, W)[places]
    return dx.reshape(N, H, W, h_mask * w_mask)


_FRAMES = "F[N, T, C, P]"
_SHIFTS = Tensor("int32[N, G]", data=lambda rng, shape, T: rng.integers(-T, T + 1, shape))
_SHIFTING = _copying("min(N, C, G, P) > 0", "C % G == 0", N=2, T=5, G=4, C=lambda G: 3 * G)


@opcase.op(inputs={"x": _FRAMES, "shifts": _SHIFTS}, outputs={"y": _FRAMES}, **_SHIFTING)
def tin_shift_forward(x: Array, shifts: Array) -> Array:
    """y[n, t] = x[n, t - shift] in each group of channels, or 0, as mmcv's tin_shift."""
    N, T, C, P = x.shape
    groups = x.reshape(N, T, shifts.shape[1], C // shifts.shape[1] * P)
    # A group at a time and in place, since real calls have hundreds of millions of elements.
    for (n, group), shift in np.ndenumerate(shifts):
        sources = np.arange(T) - shift
        groups[n, :, group] = groups[n, sources % max(T, 1), group]
        groups[n, (sources < 0) | (sources >= T), group] = 0
    return groups.reshape(x.shape)


@opcase.op(inputs={"dy": _FRAMES, "shifts": _SHIFTS}, outputs={"dx": _FRAMES}, **_SHIFTING)
def tin_shift_backward(dy: Array, shifts: Array) -> Array:
    """The same as tin_shift_forward, as in mmcv's CUDA kernel. The gradient would shift back."""
    return tin_shift_forward(dy, shifts)


_FILTER_RULES = "Q in (1, 2, 4, 8, 16, 32, 64, 128)", "k in (1, 3)", "R in (2, 4, 8)"


def _rotations(rng: opcase.Rng, shape: Shape) -> Array:
    orders = [rng.permutation(math.prod(shape[:3])) + 1 for _ in range(shape[3])]
    return np.stack(orders, -1).reshape(shape)


@opcase.op(
    inputs={"w": "F[O, I, Q, k, k]", "idx": Tensor("int32[Q, k, k, R]", data=_rotations)},
    outputs={"y": "F[O * R, I * Q, k, k]"},
    **_copying(*_FILTER_RULES, "min(O, I) > 0", O=5, I=7, Q=2, k=3, R=4),
)
def active_rotated_filter_forward(w: Array, idx: Array) -> Array:
    """R copies of each filter, in which entry l of its last three axes moves to idx[l, r] - 1.

    Each column of idx must be a permutation, counted from 1. It is mmcv's active_rotated_filter.
    """
    (O, I, Q, k, _), columns = w.shape, idx.reshape(-1, idx.shape[3]).T
    if (np.sort(columns) != np.arange(Q * k * k) + 1).any():
        raise opcase.BadParam(f"each column of idx must be a permutation of 1..{Q * k * k}")
    turned = w.reshape(O, I, -1)[:, :, np.argsort(columns)]
    return turned.swapaxes(1, 2).reshape(-1, I * Q, k, k)
