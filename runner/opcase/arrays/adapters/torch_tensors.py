"""Between PyTorch's tensors and NumPy's arrays, in every dtype, bit for bit."""

import numpy as np
import torch

from opcase.arrays.dtypes import Array, name_of, numpy_dtype
from opcase.options import HOST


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
