"""Attention kernels with one bug each."""

import math

import numpy as np
from planting import register, wide


def scale_of(bug, q, v, scale):
    depth = (v if bug == "attention_scale_from_values" else q).shape[3]
    return 1 / math.sqrt(max(depth, 1)) if scale is None else scale


def heads(bug, q, k, mask, kv_lengths, is_causal, scale, align):
    """For each batch item and query head: its key head, and its attention weights."""
    (B, H, L, _), (_, Hkv, S, _) = q.shape, k.shape
    if kv_lengths is None:
        kv_lengths = [S] * B
    elif bug == "attention_lengths_read_as_int32":
        kv_lengths = np.ascontiguousarray(kv_lengths).view(np.int32)
    i, j = np.indices((L, S))
    for b, h in np.ndindex(B, H):
        g = h % Hkv if bug == "attention_groups_interleaved" else h // (H // Hkv)
        scores = wide(q[b, h]) @ wide(k[b, g]).T * scale
        hidden = j >= kv_lengths[b]
        if is_causal:
            length = S if bug == "attention_diagonal_ignores_length" else kv_lengths[b]
            diagonal = 0 if align == "top_left" else length - L
            hidden |= j > i + diagonal + (bug == "attention_causal_off_by_one")
        if mask is not None:
            part = np.broadcast_to(mask, (B, H, L, S))[b, h]
            if mask.dtype == bool:
                hidden |= ~part
            else:
                scores += wide(part)
        scores[hidden] = -1e30 if bug == "attention_finite_mask_value" else -np.inf
        weights = np.exp(scores - scores.max(1, keepdims=True, initial=-1e30))
        yield b, h, g, weights / np.maximum(weights.sum(1, keepdims=True), 1)


def attention(bug, q, k, v, mask, kv_lengths, *, is_causal, scale, align):
    scale = scale_of(bug, q, v, scale)
    y = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    for b, h, g, p in heads(bug, q, k, mask, kv_lengths, is_causal, scale, align):
        y[b, h] = p @ wide(v[b, g])
    return y


def attention_backward(bug, q, k, v, mask, kv_lengths, dy, *, is_causal, scale, align):
    scale = scale_of(bug, q, v, scale)
    dq, dk, dv = (np.zeros_like(wide(x)) for x in (q, k, v))
    for b, h, g, p in heads(bug, q, k, mask, kv_lengths, is_causal, scale, align):
        dp = wide(dy[b, h]) @ wide(v[b, g]).T
        ds = p * (dp - (p * dp).sum(1, keepdims=True)) * scale
        dq[b, h] = ds @ wide(k[b, g])
        if bug == "attention_group_overwrites_dk":
            dk[b, g] = 0
        dk[b, g] += ds.T @ wide(q[b, h])
        dv[b, g] += p.T @ wide(dy[b, h])
    return tuple(x.astype(q.dtype) for x in (dq, dk, dv))


# A weight of zero does not stop a NaN in the padding of v.
register("sound_attention", attention, attention_backward, nan_safe=False)
register("attention_causal_off_by_one", attention)
register("attention_groups_interleaved", attention)
register("attention_lengths_read_as_int32", attention)
register("attention_diagonal_ignores_length", attention)
register("attention_finite_mask_value", attention)
register("attention_scale_from_values", attention)
register("attention_group_overwrites_dk", attention_backward)

EXPECTED = {
    "attention_causal_off_by_one": ("attention", "values", "elements are wrong"),
    "attention_groups_interleaved": ("attention", "values", "elements are wrong"),
    "attention_lengths_read_as_int32": ("attention", "values", "kv_lengths as int64"),
    "attention_diagonal_ignores_length": ("attention", "values", "elements are wrong"),
    "attention_finite_mask_value": ("attention", "values", "expected 0,"),
    "attention_scale_from_values": ("attention", "values", "elements are wrong"),
    "attention_group_overwrites_dk": ("attention_backward", "values", "dk: "),
}
