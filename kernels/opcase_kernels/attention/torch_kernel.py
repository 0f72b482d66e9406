"""Attention from PyTorch's scaled_dot_product_attention, which zeroes keyless queries from 2.5."""

import torch
from torch import Tensor
from torch.nn import functional

import opcase
from opcase_kernels.common import torch_kernel

# On a GPU, the fused kernels crash or give NaN for a tensor that starts anywhere else.
_ALIGNMENT = 16


def _visible(
    q: Tensor, keys: int, kv_lengths: Tensor | None, is_causal: bool, align: str
) -> Tensor:
    """Lengths and the causal rule as a mask, since PyTorch takes only one restriction."""
    queries = q.shape[2]
    if kv_lengths is None:
        kv_lengths = torch.tensor([keys], device=q.device)
    elif ((kv_lengths < 0) | (kv_lengths > keys)).any():
        raise opcase.BadParam(f"kv_lengths must be in [0, {keys}]")
    end = kv_lengths[:, None, None, None]
    if is_causal:
        count = torch.arange(1, queries + 1, device=q.device)[:, None]
        end = torch.minimum(end, count) if align == "top_left" else end - queries + count
    return torch.arange(keys, device=q.device) < end


# On a CPU, a query that holds NaN gets zeros, as if it had no keys.
# Masked keys and values are multiplied by 0, so NaN in them spreads.
@torch_kernel("attention", alignment=_ALIGNMENT, nan_safe=False, unsupported=["non-finite"])
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kv_lengths: Tensor | None,
    *,
    is_causal: bool,
    scale: float | None,
    align: str,
) -> Tensor:
    if kv_lengths is not None or (is_causal and (mask is not None or align != "top_left")):
        visible = _visible(q, k.shape[2], kv_lengths, is_causal, align)
        if mask is None or mask.dtype == torch.bool:
            mask = visible if mask is None else mask & visible
        else:
            mask = torch.where(visible, mask, -torch.inf)
        is_causal = False
    if not v.shape[3]:  # on a GPU, PyTorch 2.11 may return None for this
        return q.new_empty(*q.shape[:3], 0)
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


@torch_kernel("attention_backward", alignment=_ALIGNMENT, nan_safe=False)
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kv_lengths: Tensor | None,
    dy: Tensor,
    *,
    is_causal: bool,
    scale: float | None,
    align: str,
) -> tuple[Tensor, ...]:
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    with torch.enable_grad():
        y = attention(q, k, v, mask, kv_lengths, is_causal=is_causal, scale=scale, align=align)
    if not y.numel():  # autograd would return three views of one zero
        return tuple(torch.zeros_like(tensor) for tensor in (q, k, v))
    return torch.autograd.grad(y, (q, k, v), dy)
