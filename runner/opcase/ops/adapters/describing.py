"""The description of an array that a user has made."""

from typing import Any

from opcase.ops.adapters import adapter_of
from opcase.ops.dtypes import NAMES
from opcase.ops.spec import TensorSpec, dense_strides


def spec_of(array: Any) -> TensorSpec:
    """Raises TypeError for one that no case could describe."""
    adapter = adapter_of(array)
    array = adapter.strided(array)
    dtype, (_, strides) = adapter.dtype_of(array), adapter.place_of(array)
    if dtype not in NAMES:
        raise TypeError(f"cases have no dtype {dtype}")
    shape = tuple(map(int, array.shape))
    steps = zip(shape, strides, dense_strides(shape), strict=False)
    is_dense = 0 in shape or all(dim < 2 or step == usual for dim, step, usual in steps)
    return TensorSpec(shape, dtype, strides=None if is_dense else strides)
