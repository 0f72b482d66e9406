"""Signatures and references. The shape of px selects the variant."""

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import Array, Inputs
from opcase_kernels.mutual_information import data, leeway
from opcase_kernels.mutual_information.invariants import GRADIENT_SUMS
from opcase_kernels.mutual_information.lattice import Lattice, at

PX, PY, P = "F[B, S, T + 1 - modified]", "F[B, S + 1, T]", "F[B, S + 1, T + 1]"
INPUTS: Inputs = {
    # A masked edge is -inf.
    "px": Tensor(
        PX,
        special=[-np.inf],
        unread=lambda px, py, opt_boundary: ~Lattice(px, py, opt_boundary).x_edges,
    ),
    "py": Tensor(
        PY,
        special=[-np.inf],
        unread=lambda px, py, opt_boundary: ~Lattice(px, py, opt_boundary).y_edges,
    ),
    # The special values make rows that are inverted, or out of range in 32 or only in 64 bits.
    "opt_boundary": Tensor("I[B, 4]?", data=data.ragged_boxes, special=[0, 0, 1e3, 2.0**32]),
}
DTYPES = {"F": ["float32", "float64"], "I": ["int64", "int32"]}
DEFAULTS = {"B": 3, "S": 5, "T": 8, "modified": 0}


def known_variant(B: int, S: int, T: int, modified: int) -> None:
    if modified not in (0, 1):
        raise opcase.NotSupported(
            f"px has shape {[B, S, T + 1 - modified]} but its last size must be "
            f"{T + 1} (regular) or {T} (modified)"
        )


@opcase.op(
    inputs={
        **INPUTS,
        "p": Tensor(P, unread=lambda px, py, opt_boundary: Lattice(px, py, opt_boundary).box),
    },
    outputs={"p": P, "ans": "F[B]"},
    dtypes=DTYPES,
    defaults=DEFAULTS,
    check=known_variant,
    work="8 * B * (S + 1) * (T + 1)",
)
def mutual_information_forward(
    px: Array, py: Array, opt_boundary: Array | None, p: Array
) -> tuple[Array, Array]:
    """The log of the sum, over all monotone paths through a box, of exp(the path's edges).

    A row of opt_boundary is a box (s0, t0, s1, t1), corners included; by default (0, 0, S, T).
    With d = modified (0 or 1; px's shape selects it), p[s0, t0] = 0, ans = p[s1, t1], and
    p[s, t] = logaddexp(p[s-1, t-d] + px[s-1, t-d], p[s, t-1] + py[s, t-1]) over the box's points.
    Outside the box p keeps its values. Without a path ans is -inf; a NaN in the box spreads.
    An inverted row (s0 > s1 or t0 > t1) leaves p alone and gives ans = 0.
    An entry outside 0..S or 0..T is BAD_PARAM, and any other last size of px NOT_SUPPORTED.
    """
    lattice = Lattice(px, py, opt_boundary)
    lattice.check_range()
    p = np.where(lattice.box, lattice.path_sums(px, py), p)
    return p, at(p, lattice.last)


@opcase.op(
    inputs={
        **INPUTS,
        "p": Tensor(
            P,
            data=data.forward_p,
            unread=lambda px, py, opt_boundary: ~Lattice(px, py, opt_boundary).box,
        ),
        "ans_grad": Tensor("F[B]", data=data.away_from_zero),
    },
    outputs={
        "ans_grad": Tensor("F[B]", accept=leeway.overwritten_ans_grad),
        "px_grad": Tensor(PX, accept=leeway.gradient("px_grad")),
        "py_grad": Tensor(PY, accept=leeway.gradient("py_grad")),
    },
    dtypes=DTYPES,
    defaults=DEFAULTS,
    check=known_variant,
    invariants=GRADIENT_SUMS,
    forward="mutual_information_forward",
    gradients={"ans_grad": "ans", "px_grad": "px", "py_grad": "py"},
    work="11 * B * (S + 1) * (T + 1)",
)
def mutual_information_backward(
    px: Array,
    py: Array,
    opt_boundary: Array | None,
    p: Array,
    ans_grad: Array,
    *,
    overwrite_ans_grad: bool = False,
) -> tuple[Array, Array, Array]:
    """The gradients of mutual_information_forward's ans, from its p.

    G[s1, t1] = ans_grad, and elsewhere G = px_grad + py_grad, where with d = modified
    px_grad[s, t] = G[s+1, t+d] * exp(p[s, t] + px[s, t] - p[s+1, t+d]) and
    py_grad[s, t] = G[s, t+1] * exp(p[s, t] + py[s, t] - p[s, t+1]). Both are 0 outside the box.
    p is first raised to -1e30, and an exp that is not finite counts as 0.
    overwrite_ans_grad stores G[s0, t0] in ans_grad. An inverted row gives zeros and keeps ans_grad.
    A kernel may take a py weight as 1 - the px weight, and in a box without a path any finite
    gradients pass. The refusals are those of the forward op.
    """
    lattice = Lattice(px, py, opt_boundary)
    lattice.check_range()
    x_share, y_share = lattice.shares(px, py, p)
    grad = lattice.flow(x_share, y_share, np.where(lattice.last, ans_grad[:, None, None], 0))
    px_grad = np.where(lattice.x_edges, x_share * lattice.x_ends(grad)[1], 0)
    py_grad = np.where(lattice.y_edges, y_share * lattice.y_ends(grad)[1], 0)
    if overwrite_ans_grad:
        ans_grad = np.where(lattice.box.any(axis=(1, 2)), at(grad, lattice.first), ans_grad)
    return ans_grad, px_grad, py_grad
