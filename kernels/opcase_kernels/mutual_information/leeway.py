"""Backward results that differ from the reference's and are right too, as fast_rnnt's on a CPU."""

from collections.abc import Callable

import numpy as np

from opcase_kernels.common import Array, Outputs
from opcase_kernels.mutual_information.lattice import LOWEST_P, Lattice, at


def gradient(name: str) -> Callable[..., Array]:
    """Accepts what a py weight taken as 1 - the px weight does to px_grad or py_grad."""

    def accept(
        px: Array,
        py: Array,
        opt_boundary: Array | None,
        p: Array,
        out: Outputs,
        expected: Outputs,
        roundoff: float,
    ) -> Array:
        lattice = Lattice(px, py, opt_boundary)
        edges = lattice.x_edges if name == "px_grad" else lattice.y_edges
        with np.errstate(all="ignore"):
            slack = _slack(lattice, px, py, p, expected, roundoff)[name]
            close = np.isfinite(slack) & (np.abs(out[name] - expected[name]) <= slack)
        undefined = _has_no_path(lattice, p)[:, None, None] & np.isfinite(out[name])
        return np.asarray(edges & (close | undefined))

    return accept


def overwritten_ans_grad(
    px: Array,
    py: Array,
    opt_boundary: Array | None,
    p: Array,
    out: Outputs,
    overwrite_ans_grad: bool,
) -> Array:
    undefined = _has_no_path(Lattice(px, py, opt_boundary), p) & overwrite_ans_grad
    return np.asarray(undefined & np.isfinite(out["ans_grad"]))


def _has_no_path(lattice: Lattice, p: Array) -> Array:
    return np.asarray(at(p, lattice.last) == -np.inf)


def _slack(
    lattice: Lattice, px: Array, py: Array, p: Array, expected: Outputs, roundoff: float
) -> Outputs:
    """1 - w has w's absolute error however small it is, and hands that on like a gradient."""
    tail, head = lattice.x_ends(p)
    relative = 4 * roundoff * (1 + np.abs(tail) + np.abs(head))

    def inherited(x_values: Array) -> Array:
        """At the tail of each y edge, the error in the x edge that shares its head."""
        errors, at_heads, at_tails = relative * np.abs(x_values), np.zeros_like(p), np.zeros_like(p)
        np.copyto(lattice.x_ends(at_heads)[1], errors, where=lattice.x_edges & np.isfinite(errors))
        np.copyto(at_tails[:, :, :-1], at_heads[:, :, 1:], where=lattice.y_edges)
        return at_tails

    x_share, y_share = lattice.shares(px, py, p)
    y_share = y_share + inherited(x_share)[:, :, :-1]
    sources = inherited(expected["px_grad"])
    reached = p > LOWEST_P
    x_reached, y_reached = lattice.x_ends(reached)[1], lattice.y_ends(reached)[1]
    carried = lattice.flow(x_share * x_reached, y_share * y_reached, sources)
    # What leaks to points that no path reaches may go anywhere among them.
    leaked = np.where(reached, 0, sources).sum(axis=(1, 2), keepdims=True)
    return {
        "px_grad": np.where(x_reached, x_share * lattice.x_ends(carried)[1], leaked),
        "py_grad": np.where(y_reached, y_share * carried[:, :, 1:], leaked) + sources[:, :, :-1],
    }
