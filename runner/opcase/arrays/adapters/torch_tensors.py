"""Between PyTorch's tensors and NumPy's arrays, in every dtype, bit for bit."""

from functools import cache

import numpy as np
import torch

from opcase.arrays import dtypes
from opcase.arrays.dtypes import MOST_WIDENED_INTEGERS, PACKED, Array, name_of, numpy_dtype
from opcase.options import HOST


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_host(tensor: torch.Tensor) -> Array:
    """A dense copy."""
    shape, dtype = tuple(tensor.shape), numpy_dtype(dtype_name(tensor.dtype))
    if not tensor.numel():
        return np.empty(shape, dtype)
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device=HOST)
    dense.view(shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy().view(dtype).reshape(shape)


def from_host(values: Array, device: str | torch.device = HOST) -> torch.Tensor:
    """On the host it shares the array's memory, unless PyTorch cannot describe that."""
    if not values.flags.writeable or min(values.strides, default=0) < 0:
        values = values.copy()
    dtype = getattr(torch, name_of(values.dtype))
    if values.dtype.isbuiltin != 1:  # PyTorch knows neither ml_dtypes nor records
        values = values.view(f"i{values.itemsize}")
    return torch.from_numpy(values).view(dtype).to(device)


def placed(values: Array | torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """On a device, in the same dtype if PyTorch can compute with that, or else in a wider one."""
    if isinstance(values, torch.Tensor):
        return values.to(device)
    name = name_of(values.dtype)
    if name in PACKED or name == "complex32" or not hasattr(torch, name):
        values = dtypes.widened(values, single=True)
    return from_host(np.asarray(values, order="C"), device)


def widened(tensor: torch.Tensor, *, single: bool = False) -> torch.Tensor:
    """As `dtypes.widened` does it."""
    if tensor.is_complex():
        dtype = torch.complex64 if single else torch.complex128
    elif tensor.is_floating_point():
        dtype = torch.float32 if single else torch.float64
    else:
        is_kept = tensor.dtype in (torch.bool, torch.uint64)
        dtype = tensor.dtype if is_kept or tensor.numel() > MOST_WIDENED_INTEGERS else torch.int64
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
