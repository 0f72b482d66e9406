"""Between PyTorch's tensors and NumPy's arrays, in every dtype, bit for bit."""

from functools import cache

import numpy as np
import torch

from opcase.arrays import dtypes
from opcase.arrays.dtypes import MOST_WIDENED_INTEGERS, PACKED, Array, name_of, numpy_dtype
from opcase.arrays.spec import TensorSpec, dense_strides
from opcase.options import HOST


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_host(tensor: torch.Tensor) -> Array:
    """A dense copy."""
    if tensor.dtype in (torch.float64, torch.float32, torch.int64):
        return dense_copy(tensor).cpu().numpy()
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
        return values if values.device == device else values.to(device)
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


def dtype_called(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def can_stay(name: str) -> bool:
    """Whether tensors of a dtype are checked where they lie. A copy of a bool loses its poison."""
    return hasattr(torch, name) and name not in (*PACKED, "complex32", "bool")


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy has no lazy conjugation or negation, either."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def typed_view(memory: torch.Tensor, spec: TensorSpec, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype_called(spec.dtype), device=memory.device)
    shape, start = spec.storage_shape, (memory.storage_offset() + offset) // tensor.element_size()
    return tensor.set_(memory.untyped_storage(), start, shape, spec.strides or dense_strides(shape))


def words(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits as int64 if they fill those, which are read several times as fast, or as bytes."""
    if tensor.dtype is torch.int64:
        return tensor
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = dense_copy(flat)
    return flat.view(torch.uint8 if flat.nbytes % 8 else torch.int64)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not first.numel():
        return first.numel() == second.numel() == 0
    return torch.equal(words(first), words(placed(second, first.device)))
