"""Signatures and references of the random ops. A kernel may use any generator."""

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS, Array


@opcase.op(
    inputs={"x": "F[*dims]"},
    outputs={"y": "F[*dims]"},
    dtypes={"F": FLOATS},
    defaults={"dims": (8, 67)},
    where=["0 <= p <= 1", "seed >= 0"],
    random="seed",
    work="2 * prod(dims)",
)
def dropout(x: Array, *, p: float = 0.25, seed: int = 0) -> Array:
    """Each element, on its own, is 0 with probability p, and otherwise x / (1 - p)."""
    is_kept = opcase.Rng("dropout", seed).uniform(0, 1, x.shape) >= p
    return np.asarray(x * is_kept / ((1 - p) or 1))


def _distinct_logits(rng: opcase.Rng, B: int, V: int) -> Array:
    """Falling by rank, each row at its own rate, in steps that 16 bits can tell apart."""
    ranks = np.array([rng.permutation(V) for _ in range(B)]).reshape(B, V)
    return np.asarray(2 - ranks * rng.uniform(0.2, 0.8, (B, 1)))


@opcase.op(
    inputs={"logits": Tensor("F[B, V]", data=_distinct_logits)},
    outputs={"tokens": "I[B]"},
    dtypes={"F": FLOATS, "I": ("int64", "int32")},
    defaults={"B": 64, "V": 37},
    where=["V >= 1", "temperature > 0", "top_k >= 0", "0 < top_p <= 1", "seed >= 0"],
    opt_in=["temperature", "top_k", "top_p"],
    random="seed",
    work="5 * B * V",
)
def sample_tokens(
    logits: Array, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, seed: int = 0
) -> Array:
    """A token for each row, drawn from softmax(logits / temperature) after two cuts.

    The first keeps the top_k likeliest, or all if that is 0. The second keeps the fewest of those
    that hold a share top_p of them. Libraries differ over a tie at a cut, so cases avoid those.
    """
    order = np.argsort(-logits, kind="stable")[:, : top_k or None]
    ranked = np.take_along_axis(logits, order, -1)
    totals = np.cumsum(np.exp((ranked - ranked[:, :1]) / temperature), -1)
    last = (totals[:, :-1] < top_p * totals[:, -1:]).sum(-1, keepdims=True)
    drawn = opcase.Rng("tokens", seed).uniform(0, 1, last.shape)
    rank = (totals[:, :-1] < drawn * np.take_along_axis(totals, last, -1)).sum(-1, keepdims=True)
    return np.take_along_axis(order, rank, -1)[:, 0]
