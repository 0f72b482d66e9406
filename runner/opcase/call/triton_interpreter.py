"""Making Triton's interpreter treat bfloat16 as a GPU does, for the length of a call.

It holds that type as 16-bit integers. It truncates where a GPU rounds, and adds the integers where
a GPU adds the floats, so a right kernel would fail.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from opcase.arrays.dtypes import narrowed, numpy_dtype
from opcase.call.isolation import Switch

_cast, _binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and bool(value.dtype.scalar == tl.bfloat16)


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value) or value.data.dtype != np.uint16:
        return value
    return TensorHandle(value.data.view(numpy_dtype("bfloat16")).astype(np.float32), tl.float32)


def _rounded(value: Any) -> Any:
    return TensorHandle(narrowed(np.asarray(value.data), "bfloat16").view(np.uint16), tl.bfloat16)


def _rounding_cast(builder: Any, source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        return _rounded(_widened(source))
    return _cast(builder, _widened(source), target)


def _rounding_binary(builder: Any, left: Any, right: Any, operation: Any) -> Any:
    result = _binary(builder, _widened(left), _widened(right), operation)
    return _rounded(result) if _is_bfloat16(left) and result.data.dtype.kind == "f" else result


def _on_wide_operands(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: method(*map(_widened, arguments))


def _method(name: str) -> Switch:
    return Switch(
        partial(getattr, InterpreterBuilder, name), partial(setattr, InterpreterBuilder, name)
    )


AS_ON_A_GPU = {
    _method("cast_impl"): _rounding_cast,
    _method("binary_op"): _rounding_binary,
    _method("create_dot"): _on_wide_operands(InterpreterBuilder.create_dot),
}
