"""Signatures and references of scaled dot-product attention."""

import itertools
import math
from typing import Any, Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.attention import windows
from opcase_kernels.common import FLOATS, Array, Inputs, Shape

Align = Literal["top_left", "bottom_right"]

_SCORES_IN_A_BLOCK = 1 << 17
# A loop over smaller heads would cost more than it saves.
_FEWEST_IN_A_HEAD = 1 << 14


def _lengths(rng: opcase.Rng, B: int, S: int) -> Array:
    """The last sequence fills the tensor, and the others are shorter where they can be."""
    lengths = np.minimum(rng.integers(1, max(S, 2), B), S)
    lengths[-1:] = S
    return lengths


def _mask(rng: opcase.Rng, shape: Shape, M: str, is_causal: bool, spec: opcase.Spec) -> Array:
    """Hides a third of the keys, but from each query spares one that nothing else hides."""
    keys = 1 if is_causal or spec["kv_lengths"] else shape[-1]
    spared = np.arange(shape[-1]) == rng.integers(0, keys, (*shape[:-1], 1))
    visible: Array = spared | (rng.uniform(0, 3, shape) > 1)
    return visible if M == "bool" else np.where(visible, rng.uniform(-2, 2, shape), -np.inf)


def _padding(tensor: Array, kv_lengths: Array | None) -> Array:
    if kv_lengths is None:
        return np.zeros(tensor.shape, bool)
    beyond = np.arange(tensor.shape[2]) >= kv_lengths[:, None]
    return np.broadcast_to(beyond[:, None, :, None], tensor.shape)


def _check_mask_dtype(F: str, spec: opcase.Spec) -> None:
    mask = spec.get("mask")
    if mask and mask.dtype not in ("bool", F):
        raise opcase.NotSupported(f"mask has dtype {mask.dtype} but must be bool or {F}")


_Q, _K, _V, _Y = "F[B, H, L, D]", "F[B, Hkv, S, D]", "F[B, Hkv, S, Dv]", "F[B, H, L, Dv]"
_INPUTS: Inputs = {
    "q": Tensor(_Q, data=windows.features),
    "k": Tensor(_K, data=windows.features, unread=lambda k, kv_lengths: _padding(k, kv_lengths)),
    "v": Tensor(_V, unread=lambda v, kv_lengths: _padding(v, kv_lengths)),
    "mask": Tensor("M[Bm, Hm, Lm, S]?", data=_mask),
    "kv_lengths": Tensor("I[B]?", data=_lengths),
}
_SHARED: dict[str, Any] = {
    "dtypes": {"F": FLOATS, "M": ("bool", *FLOATS), "I": ("int32", "int64")},
    "defaults": {
        "B": 2,
        "H": 3,
        "L": 5,
        "S": 7,
        "D": 8,
        "Hkv": lambda H: max(H, 1),
        "Dv": lambda D: D,
        "Bm": lambda B: B,
        "Hm": lambda H: H,
        "Lm": lambda L: L,
    },
    "where": [
        "D >= 1",
        "Hkv >= 1 and H % Hkv == 0",
        "not mask.present or Bm in (1, B) and Hm in (1, H) and Lm in (1, L)",
    ],
    "check": _check_mask_dtype,
    "opt_in": ["align"],
}


def _per_query_head(tensor: Array, heads: int, kv_lengths: Array | None) -> Array:
    """k or v with its padding cleared, and each head repeated for its group of query heads."""
    return np.where(_padding(tensor, kv_lengths), 0, tensor).repeat(heads // tensor.shape[1], 1)


def _per_kv_head(gradient: Array, kv_heads: int) -> Array:
    batch, heads, *rest = gradient.shape
    return np.asarray(gradient.reshape(batch, kv_heads, heads // kv_heads, *rest).sum(2))


def _checked_lengths(kv_lengths: Array | None, keys: int) -> Array:
    """In a shape that broadcasts to the scores'."""
    length = np.array(keys) if kv_lengths is None else kv_lengths[:, None, None, None]
    if ((length < 0) | (length > keys)).any():
        raise opcase.BadParam(f"kv_lengths must be in [0, {keys}]")
    return length


def _visible(
    queries: int, keys: int, kv_lengths: Array | None, is_causal: bool, align: Align
) -> Array:
    """Which keys each query may see, before any mask."""
    i, j = np.arange(queries)[:, None], np.arange(keys)
    length = _checked_lengths(kv_lengths, keys)
    visible = j < length
    if is_causal:
        visible = visible & (j <= (i if align == "top_left" else i + length - queries))
    return np.asarray(visible)


def _weights(scores: Array, mask: Array | None, visible: Array) -> Array:
    """The softmax of the scores over the keys that each query sees."""
    if mask is not None and mask.dtype == bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask
    scores = np.where(visible, scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - peak)
    return np.where(peak == -np.inf, 0, weights / weights.sum(-1, keepdims=True))


@opcase.op(
    inputs=_INPUTS,
    outputs={"y": _Y},
    work="(1 if is_causal and L == S else 2) * B * H * L * S * (D + Dv)",
    **_SHARED,
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_lengths: Array | None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: Align = "top_left",
) -> Array:
    """y = softmax(scale * q kᵀ + mask) v, for L queries and S keys; scale defaults to 1 / √D.

    Query head h uses key and value head h // (H / Hkv). A bool mask is true where a query may
    attend, and a mask of q's dtype is added; its first three axes may be 1. Sequence b has
    kv_lengths[b] keys, then padding; a length outside [0, S] is BAD_PARAM. If `is_causal`, query i
    sees keys j <= i, as in PyTorch, or with align="bottom_right" keys j <= i + length - L, as in
    decoding from a cache. All of these combine. A query that sees no key gives zeros.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    k, v = (_per_query_head(tensor, q.shape[1], kv_lengths) for tensor in (k, v))
    visible = _visible(q.shape[2], k.shape[2], kv_lengths, is_causal, align)
    scores = (*q.shape[:3], k.shape[2])
    if math.prod(scores) <= _SCORES_IN_A_BLOCK or math.prod(scores[2:]) < _FEWEST_IN_A_HEAD:
        return np.asarray(_weights(scale * q @ k.swapaxes(2, 3), mask, visible) @ v)
    # The same for a few rows of one head at a time, whose scores stay in the cache.
    visible = np.broadcast_to(visible, scores)
    mask = None if mask is None else np.broadcast_to(mask, scores)
    batch, heads, queries, keys = scores
    y = np.empty_like(q, shape=(batch, heads, queries, v.shape[3]))
    step = math.ceil(_SCORES_IN_A_BLOCK / keys)
    for b, h, start in itertools.product(range(batch), range(heads), range(0, queries, step)):
        rows = (b, h, slice(start, start + step))
        seen = slice(np.flatnonzero(visible[rows].any(0)).max(initial=-1) + 1)
        own_mask = None if mask is None else mask[rows][:, seen]
        weights = _weights(scale * q[rows] @ k[b, h, seen].T, own_mask, visible[rows][:, seen])
        y[rows] = weights @ v[b, h, seen]
    return y


@opcase.op(
    inputs={**_INPUTS, "dy": _Y},
    outputs={"dq": _Q, "dk": _K, "dv": _V},
    forward="attention",
    gradients={"dq": "q", "dk": "k", "dv": "v", "dy": "y"},
    work="(1 if is_causal and L == S else 2) * B * H * L * S * (3 * D + 2 * Dv)",
    **_SHARED,
)
def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_lengths: Array | None,
    dy: Array,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: Align = "top_left",
) -> tuple[Array, Array, Array]:
    """The gradients of attention, from its inputs. The mask gets none.

    dk and dv are summed over each group of query heads, and are zero in the padding.
    A kernel that wants the saved output and log-sum-exp gets them from its own forward pass;
    dq and dk may carry the error of rounding that output to its dtype.
    """
    kv_heads = k.shape[1]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    k, v = (_per_query_head(tensor, q.shape[1], kv_lengths) for tensor in (k, v))
    visible = _visible(q.shape[2], k.shape[2], kv_lengths, is_causal, align)
    weights = _weights(scale * q @ k.swapaxes(2, 3), mask, visible)
    # With dy·y for the weighted mean of dy·v, as in fused kernels, so that y's rounding counts.
    mean = (dy * (weights @ v)).sum(-1, keepdims=True)
    dscores = scale * weights * (dy @ v.swapaxes(2, 3) - mean)
    dk, dv = dscores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
    return dscores @ k, _per_kv_head(dk, kv_heads), _per_kv_head(dv, kv_heads)


_WINDOWED: dict[str, Any] = _SHARED | {
    "where": [*_SHARED["where"], *windows.RULES],
    "opt_in": ["align", *windows.OPTIONS],
}


@opcase.op(
    inputs=_INPUTS,
    outputs={"y": _Y, "lse": windows.lse_of("B, H, L")},
    derived=windows.LSE_TYPE,
    work="2 * B * H * L * S * (D + Dv)",
    **_WINDOWED,
)
def windowed_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_lengths: Array | None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: Align = "top_left",
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
) -> tuple[Array, Array]:
    """`attention` with a sliding window, a soft cap, and each query's log-sum-exp.

    Query i stands at key i, or at i + length - L with align="bottom_right". It sees that key,
    window_left keys before it and window_right after it; -1 is no limit. With a softcap c, a score
    s becomes c * tanh(s / c) before the mask is added. lse is the natural logarithm of the sum of
    exp(score), and may carry the error of rounding the scores to F. For a query that sees no key
    it is infinite, of either sign.
    """
    length = _checked_lengths(kv_lengths, k.shape[2])
    offset = length - q.shape[2] if align == "bottom_right" else 0
    visible = windows.band(q.shape[2], k.shape[2], offset, is_causal, window_left, window_right)
    visible = visible & (np.arange(k.shape[2]) < length)
    if mask is not None and mask.dtype == bool:
        visible, mask = visible & mask, None
    k, v = (np.where(_padding(tensor, kv_lengths), 0, tensor) for tensor in (k, v))
    return windows.attend(q, k, v, visible, scale, softcap, mask)
