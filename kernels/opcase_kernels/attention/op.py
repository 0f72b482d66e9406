"""Signatures and references of scaled dot-product attention."""

import itertools
import math
from functools import partial
from typing import Any, Literal

import numpy as np

import opcase
from opcase import Tensor
from opcase_kernels.attention import heads, windows
from opcase_kernels.common import FLOATS, AnyArray, Array, Inputs, Shape

Align = Literal["top_left", "bottom_right"]

# A loop over single heads costs more than it saves if a block holds more of them than this.
_MOST_HEADS_IN_A_BLOCK = 8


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
    "portable": True,
}


def _checked_lengths(kv_lengths: AnyArray | None, keys: int) -> int | AnyArray:
    """In a shape that broadcasts to the scores'."""
    if kv_lengths is None:
        return keys
    if not all(0 <= length <= keys for length in kv_lengths.tolist()):
        raise opcase.BadParam(f"kv_lengths must be in [0, {keys}]")
    return kv_lengths[:, None, None, None]


def _cleared(tensor: AnyArray, kv_lengths: AnyArray | None) -> AnyArray:
    """k or v with zeros for its padding, where a NaN would outlast a weight of 0."""
    if kv_lengths is None:
        return tensor
    xp = opcase.namespace(tensor)
    is_key = xp.arange(tensor.shape[2])[:, None] < kv_lengths[:, None, None, None]
    return xp.where(is_key, tensor, 0.0)


def _per_kv_head(gradient: AnyArray, kv_heads: int) -> AnyArray:
    batch, query_heads, *rest = gradient.shape
    groups = gradient.reshape(batch, kv_heads, query_heads // kv_heads, *rest)
    return opcase.namespace(gradient).sum(groups, axis=2)


def _visible(
    q: AnyArray, k: AnyArray, kv_lengths: AnyArray | None, is_causal: bool, align: Align
) -> AnyArray:
    """Which keys each query may see, before any mask. It has four axes."""
    xp, queries, keys = opcase.namespace(q), q.shape[2], k.shape[2]
    i, j = xp.arange(queries)[:, None], xp.arange(keys)[None, None, None]
    length = _checked_lengths(kv_lengths, keys)
    visible = j < length
    if is_causal:
        visible = visible & (j <= (i if align == "top_left" else i + length - queries))
    return visible


def _head_by_head(
    q: AnyArray, k: AnyArray, v: AnyArray, mask: AnyArray | None, visible: AnyArray, scale: float
) -> AnyArray:
    """Attention for a block of one head's rows at a time, up to the last key that they see."""
    xp = opcase.namespace(q)
    batch, query_heads, queries, keys = scores = (*q.shape[:3], k.shape[2])
    group, step = query_heads // k.shape[1], math.ceil(heads.scores_in_a_block(q) / keys)
    visible = xp.broadcast_to(visible, (batch, 1, queries, keys))
    mask = None if mask is None else xp.broadcast_to(mask, scores)
    blocks = []
    # Each query sees a run of keys from the first, and no shorter one than the query before.
    lasts = [min(start + step, queries) - 1 for start in range(0, queries, step)]
    for b in range(batch):
        ends = xp.sum(visible[b, 0, lasts], axis=1).tolist()
        for h, (at, end) in itertools.product(range(query_heads), enumerate(ends)):
            rows = slice(at * step, (at + 1) * step)
            own_k, own_v = k[b, h // group, :end], v[b, h // group, :end]
            own_mask = None if mask is None else mask[b, h, rows, :end]
            own_scores = scale * q[b, h, rows] @ own_k.T
            weights, _ = heads.softmax(own_scores, own_mask, visible[b, 0, rows, :end])
            blocks.append(weights @ own_v)
    return xp.concat(blocks).reshape(batch, query_heads, queries, v.shape[3])


@opcase.op(
    inputs=_INPUTS,
    outputs={"y": _Y},
    work="(1 if is_causal and L == S else 2) * B * H * L * S * (D + Dv)",
    **_SHARED,
)
def attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    mask: AnyArray | None,
    kv_lengths: AnyArray | None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: Align = "top_left",
) -> AnyArray:
    """y = softmax(scale * q kᵀ + mask) v, for L queries and S keys; scale defaults to 1 / √D.

    Query head h uses key and value head h // (H / Hkv). A bool mask is true where a query may
    attend, and a mask of q's dtype is added; its first three axes may be 1. Sequence b has
    kv_lengths[b] keys, then padding; a length outside [0, S] is BAD_PARAM. If `is_causal`, query i
    sees keys j <= i, as in PyTorch, or with align="bottom_right" keys j <= i + length - L, as in
    decoding from a cache. All of these combine. A query that sees no key gives zeros.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    visible = _visible(q, k, kv_lengths, is_causal, align)
    k, v = (_cleared(tensor, kv_lengths) for tensor in (k, v))
    block, in_a_head = heads.scores_in_a_block(q), q.shape[2] * k.shape[2]
    if _MOST_HEADS_IN_A_BLOCK * in_a_head >= block and math.prod(q.shape[:2]) * in_a_head > block:
        return _head_by_head(q, k, v, mask, visible, scale)
    return windows.attend(q, k, v, visible, scale, 0.0, mask)[0]


def _gradients(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    mask: AnyArray | None,
    visible: AnyArray,
    dy: AnyArray,
    scale: float,
) -> heads.Results:
    xp, kv_heads = opcase.namespace(q), k.shape[1]
    weights, _ = heads.softmax(heads.product(scale * q, k.swapaxes(2, 3)), mask, visible)
    # With dy·y for the weighted mean of dy·v, as in fused kernels, so that y's rounding counts.
    mean = xp.sum(dy * heads.product(weights, v), axis=-1, keepdims=True)
    dscores = scale * weights * (heads.product(dy, v.swapaxes(2, 3)) - mean)
    dk, dv = dscores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
    return heads.product(dscores, k), _per_kv_head(dk, kv_heads), _per_kv_head(dv, kv_heads)


@opcase.op(
    inputs={**_INPUTS, "dy": _Y},
    outputs={"dq": _Q, "dk": _K, "dv": _V},
    forward="attention",
    gradients={"dq": "q", "dk": "k", "dv": "v", "dy": "y"},
    work="(1 if is_causal and L == S else 2) * B * H * L * S * (3 * D + 2 * Dv)",
    **_SHARED,
)
def attention_backward(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    mask: AnyArray | None,
    kv_lengths: AnyArray | None,
    dy: AnyArray,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: Align = "top_left",
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The gradients of attention, from its inputs. The mask gets none.

    dk and dv are summed over each group of query heads, and are zero in the padding.
    A kernel that wants the saved output and log-sum-exp gets them from its own forward pass;
    dq and dk may carry the error of rounding that output to its dtype.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    visible = _visible(q, k, kv_lengths, is_causal, align)
    k, v = (_cleared(tensor, kv_lengths) for tensor in (k, v))
    dq, dk, dv = heads.in_blocks(partial(_gradients, scale=scale), q, k, v, mask, visible, dy)
    return dq, dk, dv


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
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    mask: AnyArray | None,
    kv_lengths: AnyArray | None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    align: Align = "top_left",
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
) -> tuple[AnyArray, AnyArray]:
    """`attention` with a sliding window, a soft cap, and each query's log-sum-exp.

    Query i stands at key i, or at i + length - L with align="bottom_right". It sees that key,
    window_left keys before it and window_right after it; -1 is no limit. With a softcap c, a score
    s becomes c * tanh(s / c) before the mask is added. lse is the natural logarithm of the sum of
    exp(score), and may carry the error of rounding the scores to F. For a query that sees no key
    it is infinite, of either sign.
    """
    length = _checked_lengths(kv_lengths, k.shape[2])
    offset = length - q.shape[2] if align == "bottom_right" else 0
    visible = windows.band(q, k, offset, is_causal, window_left, window_right)
    visible = visible & (opcase.namespace(q).arange(k.shape[2]) < length)
    k, v = (_cleared(tensor, kv_lengths) for tensor in (k, v))
    y, lse = windows.attend(q, k, v, visible, scale, softcap, mask)
    return y, lse
