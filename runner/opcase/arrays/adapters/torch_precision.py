"""PyTorch's settings that give float32 products fewer bits, as TF32 does."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from opcase.arrays.adapters.limits import replaced
from opcase.arrays.disturbance import Kind

_TYPES = {"tf32": "tf32", "bf16": "bfloat16"}


def _settings(device: str) -> dict[Kind, Any]:
    backends: Any = torch.backends
    if device.startswith("cuda"):
        return {Kind.PRODUCT: backends.cuda.matmul, Kind.CONVOLUTION: backends.cudnn.conv}
    return {Kind.PRODUCT: backends.mkldnn.matmul, Kind.CONVOLUTION: backends.mkldnn.conv}


def reduced_products(device: str, kinds: set[Kind]) -> dict[Kind, str]:
    """Those of these kinds that the present settings compute in a narrower type, with that type."""
    asked = {kind: _settings(device)[kind].fp32_precision for kind in kinds}
    return {
        kind: _TYPES[precision]
        for kind, precision in asked.items()
        if precision in _TYPES and (device.startswith("cuda") or _loses_bits(kind, device))
    }


def _loses_bits(kind: Kind, device: str) -> bool:
    """Most processors have no such arithmetic, and ignore the setting."""
    side, low_bit = 64, 2.0**-14
    values = torch.full((side, side), 1 + low_bit, dtype=torch.float32, device=device)
    ones = torch.ones_like(values)
    if kind is Kind.PRODUCT:
        total = values @ ones
    else:
        total = torch.conv2d(values.expand(2, side, side, side), ones[..., None, None])
    return bool(total.max() < side * (1 + low_bit / 2))


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    with ExitStack() as stack:
        for setting in _settings(device).values():
            if setting.fp32_precision in _TYPES:
                stack.enter_context(replaced(setting, "fp32_precision", "ieee"))
        yield
