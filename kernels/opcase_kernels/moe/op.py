"""Signatures and references of routing and of the grouped product."""

from itertools import pairwise
from typing import Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.common import FLOATS_TO_32, Array, Outputs

Scoring = Literal["softmax", "sigmoid"]

_DTYPES = {"F": FLOATS_TO_32, "I": ("int32", "int64")}
# Scores that are within a few roundings of float32, or that underflow in it, are a tie.
_TIE = 2.0**-20
_UNDERFLOW = 2.0**-126


def _scores(logits: Array, scoring: Scoring) -> Array:
    xp = opcase.namespace(logits)
    if scoring == "sigmoid":
        scores: Array = 1 / (1 + xp.exp(-logits))
    else:
        scores = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
        scores = scores / xp.sum(scores, axis=-1, keepdims=True)
    return scores


def _are_best(logits: Array, bias: Array | None, out: Outputs, k: int, scoring: Scoring) -> Array:
    bias = np.zeros(1) if bias is None else bias
    ranked = _scores(logits, scoring) + bias
    size = np.abs(np.sort(ranked)[:, -k, None]) + np.abs(bias).max()
    tolerance = _TIE * size + _UNDERFLOW
    return opcase.is_top_k(ranked, out["experts"], ordered=False, tolerance=tolerance)


@opcase.op(
    inputs={
        "logits": Tensor("F[T, E]", data=lambda rng, shape: rng.normal(0, 2, shape), special=[2]),
        "bias": Tensor("float32[E]?", data=lambda rng, shape: rng.uniform(-0.2, 0.2, shape)),
    },
    outputs={"weights": "float32[T, k]", "experts": Tensor("I[T, k]", accept=_are_best)},
    dtypes=_DTYPES,
    defaults={"T": 9, "E": 8},
    where=["1 <= k <= E"],
    opt_in=["scoring", "renormalize"],
    work="5 * T * E",
    portable=True,
)
def moe_route(
    logits: Array,
    bias: Array | None,
    *,
    k: int = 2,
    scoring: Scoring = "softmax",
    renormalize: bool = True,
    experts: Array | None = None,
) -> tuple[Array, Array]:
    """Each token's k experts of the highest score, and those scores as their weights.

    The bias is added for the choice alone, as in DeepSeek-V3. If `renormalize`, a token's weights
    sum to 1. Any order passes, and any choice among equal scores.
    """
    xp = opcase.namespace(logits)
    scores = _scores(logits, scoring)
    if experts is None:
        ranked = scores if bias is None else scores + bias
        experts = xp.argsort(-ranked, axis=-1, stable=True)[:, :k]
    weights = xp.take_along_axis(scores, experts, axis=-1)
    return weights / xp.sum(weights, axis=-1, keepdims=True) if renormalize else weights, experts


def _ends(rng: opcase.Rng, G: int, T: int) -> Array:
    """Uneven groups that hold all the rows. Every third is empty, from the second on."""
    ends = np.sort(rng.integers(0, T + 1, G))
    ends[1::3] = ends[:-1:3]
    ends[-1:] = T
    return ends


def _of_empty_groups(offsets: Array) -> Array:
    return np.asarray(np.diff(offsets, prepend=0)[:, None, None] == 0)


def _after_the_groups(offsets: Array, T: int) -> Array:
    return np.asarray(np.arange(T)[:, None] >= offsets[-1])


@opcase.op(
    inputs={
        "x": Tensor("F[T, K]", unread=_after_the_groups),
        "w": Tensor("F[G, K, N]", unread=_of_empty_groups),
        "offsets": Tensor("I[G]", data=_ends),
    },
    outputs={"y": Tensor("F[T, N]", unspecified=_after_the_groups)},
    dtypes=_DTYPES,
    defaults={"T": 19, "G": 4, "K": 24, "N": 16},
    where=["G >= 1"],
    work="2 * T * K * N",
    portable=True,
)
def grouped_matmul(x: Array, w: Array, offsets: Array) -> Array:
    """Group g is the rows of x from offsets[g - 1], or 0, up to offsets[g]. They are times w[g].

    A group may be empty. Rows of y after the last group may hold anything. Offsets that fall, or
    lie outside [0, T], are BAD_PARAM.
    """
    xp = opcase.namespace(x)
    bounds = [0, *offsets.tolist()]
    if any(start > end for start, end in pairwise([*bounds, len(x)])):
        raise opcase.BadParam(f"offsets must be in [0, {len(x)}], and never fall")
    products = [x[start:end] @ w[g] for g, (start, end) in enumerate(pairwise(bounds))]
    y: Array = xp.concat([*products, xp.zeros((len(x) - bounds[-1], w.shape[2]), dtype=x.dtype)])
    return y
