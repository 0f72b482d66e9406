"""The description of an array that a user has made."""

from typing import Any

from opcase.arrays.adapters import adapter_of
from opcase.arrays.dtypes import DTYPES, NAMES, PACKED
from opcase.arrays.packing import PACKED_FORMS, unpacked_shape
from opcase.arrays.spec import TensorSpec, dense_strides
from opcase.ops.op import Op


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


def spec_in_call(op: Op, name: str, array: Any, stated: str | None = None) -> TensorSpec:
    """As `spec_of`, for one of an op's tensors, which may come packed. Its dtype may be stated."""
    spec = spec_of(array)
    if adapter_of(array).dtype_of(array) == "float4_e2m1fn_x2":
        stated = "float4_e2m1fn"
    dtype = packed_type(op, name, spec.dtype, stated)
    if dtype is None:
        return spec
    bits = DTYPES[dtype].bits
    if not spec.shape or any(8 * n % bits for n in (spec.shape[-1], *(spec.strides or ())[:-1])):
        raise TypeError(f"{name} has shape {list(spec.shape)}, whose rows hold no whole {dtype}")
    strides = spec.strides and (*(8 * step // bits for step in spec.strides[:-1]), spec.strides[-1])
    return TensorSpec(unpacked_shape(spec.shape, dtype), dtype, strides=strides)


def packed_type(op: Op, name: str, form: str, stated: str | None) -> str | None:
    """What an array of the dtype `form` holds, if it is packed. Raises TypeError if in doubt."""
    variable = op.tensors[name].dtype
    choices = [stated] if stated else op.dtypes.get(variable, [variable])
    found = [dtype for dtype in choices if dtype in PACKED]
    if form not in PACKED_FORMS or form in choices or not found:
        return None
    if len(found) > 1:
        raise TypeError(f"{name} is packed, and may be {' or '.join(found)}; state its dtype")
    return found[0]
