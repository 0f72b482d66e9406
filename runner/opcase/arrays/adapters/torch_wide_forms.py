"""Ops that PyTorch has only in narrow types, written out so that they run in any."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

Tensor = torch.Tensor


def _scaled(values: Tensor, scale: Tensor) -> Tensor:
    """One scale for the tensor, for each row or column, or for each block."""
    if scale.numel() == 1:
        return values * scale.reshape(())
    if scale.dim() != 2:
        raise NotImplementedError("scales in a device's own layout have no wide form")
    for axis, length in enumerate(values.shape):
        scale = scale.repeat_interleave(-(-length // scale.shape[axis]), axis).narrow(
            axis, 0, length
        )
    return values * scale


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    wide = torch.get_default_dtype()
    product = _scaled(a.to(wide), scale_a.to(wide)) @ _scaled(b.to(wide), scale_b.to(wide))
    if bias is not None:
        product = product + bias
    return product.to(out_dtype or wide)


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The groups end at `offs`, along the axis that a matrix has in place of a batch."""
    if offs is None:
        return a @ b
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    # What lies past the last group is left unwritten, and is zero here.
    product = a.new_zeros(a.shape[-2], b.shape[-1])
    for number, group in enumerate(groups):
        if a.dim() == 2:
            product[group] = a[group] @ b[number]
        else:
            product[:, group] = a[number] @ b[:, group]
    return product


WIDE_FORMS: dict[str, Callable[..., Any]] = {"_scaled_mm": _scaled_mm, "_grouped_mm": _grouped_mm}
