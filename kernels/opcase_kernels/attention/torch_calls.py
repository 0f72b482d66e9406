"""The aten calls that amount to attention: PyTorch's fused kernels, when there is no dropout."""

from collections.abc import Callable
from typing import Any

import torch

from opcase_kernels.common import Record

# The kernels order their arguments differently, and spell some of them differently too.
_INPUTS = {
    "query": "q",
    "key": "k",
    "value": "v",
    "attn_mask": "mask",
    "attn_bias": "mask",
    "grad_out": "dy",
    "grad_out_": "dy",
}


def _translator(call: str, align: str) -> Callable[..., None]:
    def translate(record: Record, *args: Any, **kwargs: Any) -> None:
        names = (
            argument.name for argument in getattr(torch.ops.aten, call).default._schema.arguments
        )
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = {
            ours: given[name] for name, ours in _INPUTS.items() if given.get(name) is not None
        }
        if given.get("dropout_p") or any(inputs[name].ndim != 4 for name in "qkv"):
            return
        queries, keys = inputs["q"].shape[2], inputs["k"].shape[2]
        if "mask" in inputs:
            mask = inputs["mask"][(None,) * (4 - inputs["mask"].ndim)]
            inputs["mask"] = mask.expand(-1, -1, -1, keys)
        params: dict[str, Any] = {"is_causal": given.get("is_causal", False)}
        if params["is_causal"] and queries != keys:
            params["align"] = align
        if given.get("scale") is not None:
            params["scale"] = float(given["scale"])
        record("attention_backward" if "dy" in inputs else "attention", inputs, params=params)

    return translate


_FUSED = {
    "_scaled_dot_product_flash_attention_for_cpu": "top_left",
    "_scaled_dot_product_flash_attention": "bottom_right",
    "_scaled_dot_product_efficient_attention": "top_left",
    "_scaled_dot_product_cudnn_attention": "top_left",
}
CALLS = {
    # A dispatch mode sees this one whole only in inference mode.
    "scaled_dot_product_attention": _translator("scaled_dot_product_attention", "top_left"),
    **{
        call: _translator(call, align)
        for forward, align in _FUSED.items()
        for call in (forward, f"{forward}_backward")
    },
}
