"""ONNX's Attention as our op."""

from typing import Any

import numpy as np

import opcase
from opcase_kernels.common import Array, Record, with_absent


def _by_head(tensor: Array, heads: int) -> Array:
    return tensor.reshape(*tensor.shape[:2], heads, -1).swapaxes(1, 2)


def _full_mask(mask: Array, keys: int) -> Array:
    """A mask of rank 4. ONNX lets one stop short, which hides the remaining keys."""
    mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    full = np.full((*mask.shape[:3], keys), False if mask.dtype == bool else -np.inf, mask.dtype)
    full[..., : mask.shape[3]] = mask
    return full


def _attention(
    record: Record, inputs: list[Any], outputs: list[Array], attributes: dict[str, Any]
) -> None:
    q, k, v, mask, past_k, past_v, kv_lengths = with_absent(inputs, 7)
    y = outputs[0]
    if q.ndim == 3:
        q, y = (_by_head(tensor, attributes["q_num_heads"]) for tensor in (q, y))
        k, v = (_by_head(tensor, attributes["kv_num_heads"]) for tensor in (k, v))
    params: dict[str, Any] = {"is_causal": bool(attributes.get("is_causal", 0))}
    if "scale" in attributes:
        params["scale"] = attributes["scale"]
    window = {f"window_{s}": attributes.get(f"{s}_window_size", -1) for s in ("left", "right")}
    has_window = max(window.values()) >= 0
    op = "attention"
    if has_window or attributes.get("softcap"):
        op = "windowed_attention"
        params |= {**window, "softcap": attributes.get("softcap", 0.0)}
    if past_k is not None:
        if has_window and not params["is_causal"]:
            if k.shape[2] != q.shape[2]:
                raise opcase.NotSupported("the window's diagonal ends in neither corner")
            params["align"] = "bottom_right"
        # ONNX's diagonal starts after the past keys, so no query sees more new keys than L.
        if params["is_causal"]:
            if k.shape[2] < q.shape[2]:
                raise opcase.NotSupported("the causal diagonal ends in neither corner")
            kv_lengths = np.full(len(q), past_k.shape[2] + q.shape[2], np.int64)
        k, v = np.concatenate((past_k, k), 2), np.concatenate((past_v, v), 2)
    tensors = {"q": q, "k": k, "v": v}
    if mask is not None:
        tensors["mask"] = _full_mask(mask, k.shape[2])
    if kv_lengths is not None:
        tensors["kv_lengths"] = kv_lengths
        if params["is_causal"] or has_window:
            params["align"] = "bottom_right"
    record(op, tensors, params=params, outputs={"y": y})


NODES = {"Attention": _attention}
