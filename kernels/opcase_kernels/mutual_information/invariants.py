"""Every path crosses each cut of its box once, so the gradients on a cut sum to ans_grad.

The element bound must allow for errors in p, which grow with the lattice. These sums need only
allow for the kernel's own rounding.
"""

from collections.abc import Callable

import numpy as np

from opcase_kernels.common import Array, Outputs
from opcase_kernels.mutual_information.lattice import Lattice

Comparison = tuple[Array, Array, Array]
# From the outputs: the sum on each cut as [item, cut], and which cuts go through the item's box.
Cuts = Callable[[Lattice, Outputs], tuple[Array, Array]]

# Sums that the reference misses by more than this belong to an item without a path, or with a p
# that is not the forward pass's.
_CONSISTENT = 0.01
# Gradients beyond this range may underflow or overflow on the way.
_SMALLEST, _LARGEST = 1e-25, 1e35


def _summing_to_ans_grad(cuts: Cuts) -> Callable[..., Comparison]:
    def invariant(
        px: Array,
        py: Array,
        opt_boundary: Array | None,
        p: Array,
        ans_grad: Array,
        out: Outputs,
        expected: Outputs,
        roundoff: float,
    ) -> Comparison:
        lattice = Lattice(px, py, opt_boundary)
        wanted, size = ans_grad[:, None], np.abs(ans_grad[:, None])
        with np.errstate(all="ignore"):
            sums, applies = cuts(lattice, out)
            inherited = np.where(applies, np.abs(cuts(lattice, expected)[0] - wanted), 0)
            error = rounding_error(lattice, px, py, p, ans_grad, expected, roundoff)[:, None]
            consistent = (inherited <= _CONSISTENT * size).all(axis=1, keepdims=True)
            applies = applies & consistent & (error < 0.1) & (size > _SMALLEST) & (size < _LARGEST)
            allowed = inherited + size * error
        return (
            np.where(applies, sums, 0),
            np.where(applies, wanted, 0),
            np.where(applies, allowed, 0),
        )

    invariant.__name__, invariant.__doc__ = cuts.__name__, cuts.__doc__
    return invariant


def rounding_error(
    lattice: Lattice,
    px: Array,
    py: Array,
    p: Array,
    ans_grad: Array,
    expected: Outputs,
    roundoff: float,
) -> Array:
    """For each item, the relative error that rounding may give the gradient on any cut.

    An edge's weight is exp(p + px - p'), so rounding p + px costs it up to roundoff * |p|. These
    errors add along a path like a random walk, except where the edges round alike (constants, or
    values below p's last place). Each edge counts by the probability that a path uses it.
    """
    B = len(p)
    length, squares, drift = np.zeros((3, B))
    for edge, grad, (tail, head) in (
        (px, expected["px_grad"], lattice.x_ends(p)),
        (py, expected["py_grad"], lattice.y_ends(p)),
    ):
        usage = np.abs(grad / ans_grad[:, None, None])
        used = usage > 1e-12
        item, usage, edge = np.nonzero(used)[0], usage[used], edge[used]
        magnitude = np.maximum(np.abs(tail[used]), np.abs(head[used]))
        length += np.bincount(item, usage, B)
        squares += np.bincount(item, usage * magnitude**2, B)
        exponent = np.clip(np.frexp(magnitude)[1], 0, 127)
        last_place = np.ldexp(roundoff, exponent)
        lost = usage * (edge - last_place * np.rint(edge / last_place))
        by_exponent = np.bincount(item * 128 + exponent, lost, B * 128).reshape(B, 128)
        drift += np.abs(by_exponent).sum(axis=1)
    # A few more roundings than the walk's: short paths do not average out.
    steps = 2 + 6 / np.sqrt(np.maximum(length, 1))
    return np.asarray(roundoff * (steps * np.sqrt(squares) + 8 * length + 16) + 2 * drift)


@_summing_to_ans_grad
def px_grad_rows_sum_to_ans_grad(lattice: Lattice, grads: Outputs) -> tuple[Array, Array]:
    """Each row of px_grad in the box sums to ans_grad."""
    return grads["px_grad"].sum(axis=2, dtype=np.float64), lattice.x_edges.sum(axis=2) > 0


@_summing_to_ans_grad
def py_grad_columns_sum_to_ans_grad(lattice: Lattice, grads: Outputs) -> tuple[Array, Array]:
    """Each column of py_grad in the box sums to ans_grad; if modified, with that of px_grad."""
    sums = grads["py_grad"].sum(axis=1, dtype=np.float64)
    if lattice.modified:
        sums += grads["px_grad"].sum(axis=1, dtype=np.float64)
    return sums, lattice.y_edges.sum(axis=1) > 0


@_summing_to_ans_grad
def ans_grad_comes_back(lattice: Lattice, grads: Outputs) -> tuple[Array, Array]:
    """The gradient that reaches the first point is ans_grad again."""
    return grads["ans_grad"][:, None], lattice.first.sum(axis=(1, 2))[:, None] > 0


GRADIENT_SUMS = (px_grad_rows_sum_to_ans_grad, py_grad_columns_sum_to_ans_grad, ans_grad_comes_back)
