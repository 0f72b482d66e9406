"""Prefix-scan kernels that write into the caller's buffers, whatever their strides."""

from collections.abc import Iterator

import numpy as np

import opcase
from opcase_kernels.common import Array
from opcase_kernels.mutual_information import scan
from opcase_kernels.mutual_information.guards import check_tensors, checked_boxes

Crop = tuple[int, slice, slice]


@opcase.kernel("mutual_information_forward", "numpy", guards=True, deterministic=True)
def forward(
    px: Array, py: Array, opt_boundary: Array | None, p: Array, *, out: tuple[Array, Array]
) -> None:
    p_out, ans = out
    check_tensors({"px": px, "py": py, "opt_boundary": opt_boundary, "p": p, "ans": ans})
    crops = list(_crops(px, py, opt_boundary))
    ans[:] = 0
    with np.errstate(all="ignore"):
        for x_edges, y_edges, points in crops:
            scan.forward(px[x_edges], py[y_edges], p_out[points])
            ans[points[0]] = p_out[points][-1, -1]


@opcase.kernel("mutual_information_backward", "numpy", guards=True, deterministic=True)
def backward(
    px: Array,
    py: Array,
    opt_boundary: Array | None,
    p: Array,
    ans_grad: Array,
    *,
    overwrite_ans_grad: bool,
    out: tuple[Array, Array, Array],
) -> None:
    ans_grad_out, px_grad, py_grad = out
    inputs = {"px": px, "py": py, "opt_boundary": opt_boundary, "p": p, "ans_grad": ans_grad}
    check_tensors(inputs | {"px_grad": px_grad, "py_grad": py_grad})
    crops = list(_crops(px, py, opt_boundary))
    px_grad[:] = py_grad[:] = 0
    with np.errstate(all="ignore"):
        for x_edges, y_edges, points in crops:
            b = points[0]
            arrived = scan.backward(
                px[x_edges], py[y_edges], p[points], ans_grad[b], px_grad[x_edges], py_grad[y_edges]
            )
            if overwrite_ans_grad:
                ans_grad_out[b] = arrived


def _crops(px: Array, py: Array, boundary: Array | None) -> Iterator[tuple[Crop, Crop, Crop]]:
    """The x edges, y edges and points of each box that is not inverted."""
    (B, S, width), T = px.shape, py.shape[2]
    rows = None if boundary is None else boundary.tolist()
    for b, (s0, t0, s1, t1) in enumerate(checked_boxes(rows, B, S, T)):
        if s0 <= s1 and t0 <= t1:
            yield (
                (b, slice(s0, s1), slice(t0, t1 + width - T)),
                (b, slice(s0, s1 + 1), slice(t0, t1)),
                (b, slice(s0, s1 + 1), slice(t0, t1 + 1)),
            )
