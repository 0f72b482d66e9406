"""Watching a NumPy reference compute, through a subclass of ndarray.

A step is one ufunc, or one function such as `einsum`. Values leave the trace through `np.asarray`,
Python's `math` or another library, and rejoin it when they meet a traced array. What happened to
them in between is not seen, which only makes the bound tighter.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import Array, name_of

# The ufuncs that only choose a value or change its sign, and so never round.
_EXACT_UFUNCS = frozenset(
    {"maximum", "minimum", "fmax", "fmin", "clip", "negative", "positive", "absolute", "fabs"}
    | {"copysign", "sign", "conjugate", "floor", "ceil", "rint", "trunc", "heaviside"}
)
# The functions that compute without calling a ufunc on their argument. The others move values.
_ARITHMETIC_FUNCTIONS = frozenset(
    {"sum", "prod", "cumsum", "cumprod", "mean", "average", "var", "std", "trace", "diff"}
    | {"nansum", "nanmean", "nanvar", "nanstd", "bincount", "interp", "polyval", "sinc"}
    | {"dot", "vdot", "inner", "outer", "tensordot", "einsum", "kron", "cross"}
    | {"convolve", "correlate", "cov", "corrcoef"}
)
_ARITHMETIC_MODULES = ("numpy.fft", "numpy.linalg")
# Libraries make these functions from a constant: what they multiply the result by, or the operand.
_RESULT_FACTORS = {
    "log2": 1 / math.log(2),
    "log10": 1 / math.log(10),
    **dict.fromkeys(("degrees", "rad2deg"), 180 / math.pi),
    **dict.fromkeys(("radians", "deg2rad"), math.pi / 180),
}
_OPERAND_FACTORS = {"exp2": math.log(2)}


def traced(values: Array, disturbance: Disturbance) -> Array:
    wrapped: Array = _wrapped(values, disturbance)
    return wrapped


class Traced(np.ndarray[Any, np.dtype[Any]]):
    """An array that reports each step it takes part in, and whose results do so too."""

    disturbance = Disturbance()

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Traced):
            self.disturbance = source.disturbance

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        step, options = getattr(ufunc, method), _plain(options)
        if method == "at" or ufunc.__name__ in _EXACT_UFUNCS:
            return _wrapped(step(*_plain(inputs), **options), self.disturbance)
        if method in ("__call__", "outer") and not _only_compares(ufunc):
            operands = tuple(self._operand(value) for value in inputs)
        else:
            operands = _plain(inputs)
        if method == "__call__" and ufunc is np.divide and isinstance(operands[1], np.ndarray):
            operands = (operands[0], self.disturbance.divisor(operands[1]))
        addends: tuple[Any, ...] = ()
        if method == "__call__" and ufunc in (np.add, np.subtract):
            # A copy, as the step may overwrite an operand.
            addends = tuple(np.array(x) for x in operands) if "out" in options else operands
        if factor := _OPERAND_FACTORS.get(ufunc.__name__):
            operands = (operands[0] * (self.disturbance.constant(factor) / factor),)
        result = step(*operands, **options)
        if (factor := _RESULT_FACTORS.get(ufunc.__name__)) and "out" not in options:
            result = result * (self.disturbance.constant(factor) / factor)
        return self._finished(result, addends, options.get("where", True))

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        module = function.__module__ or ""
        if function.__name__ in _ARITHMETIC_FUNCTIONS or module.startswith(_ARITHMETIC_MODULES):
            operands = [self._operand(x) if isinstance(x, np.ndarray) else _plain(x) for x in args]
            result = function(*operands, **_plain(kwargs))
            if function is np.mean and np.size(result):
                # A mean hides a constant: the count that it divides by.
                count = max(np.size(operands[0]) / np.size(result), 1)
                result = result * (count / self.disturbance.constant(count))
            return self._finished(result)
        return _wrapped(function(*_plain(args), **_plain(kwargs)), self.disturbance)

    # As methods, these would count their own sum and division as steps, or be no step at all.
    def mean(self, *args: Any, **kwargs: Any) -> Any:
        return np.mean(self, *args, **kwargs)

    def var(self, *args: Any, **kwargs: Any) -> Any:
        return np.var(self, *args, **kwargs)

    def std(self, *args: Any, **kwargs: Any) -> Any:
        return np.std(self, *args, **kwargs)

    def dot(self, *args: Any, **kwargs: Any) -> Any:
        return np.dot(self, *args, **kwargs)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Traced):
            return value.view(np.ndarray)
        if isinstance(value, np.ndarray) and value.ndim:
            return self.disturbance.outsider(value) if _is_float(value) else value
        if isinstance(value, float | np.floating) or (type(value) is int and _is_float(self)):
            changed = self.disturbance.constant(float(value))
            return value if changed == value else changed
        return value

    def _finished(self, result: Any, addends: tuple[Any, ...] = (), where: Any = True) -> Any:
        if isinstance(result, np.inexact):
            result = np.array(result)
        if isinstance(result, np.ndarray) and result.size and result.flags.writeable:
            # np.vectorize and np.frompyfunc give Python's floats.
            is_boxed = result.dtype == object and isinstance(result.flat[0], float)
            values = result.astype(np.float64) if is_boxed else result
            if _is_float(values):
                np.copyto(result, self.disturbance.result(values, addends), "unsafe", where)
        return _wrapped(result, self.disturbance)


def _only_compares(ufunc: np.ufunc) -> bool:
    return ufunc.__name__.startswith(("less", "greater", "equal", "not_equal", "logical", "is"))


def _is_float(values: Array) -> bool:
    return values.dtype.kind in "fc" or name_of(values.dtype) == "bfloat16"


def _plain(value: Any) -> Any:
    """The same arguments with every traced array as an ordinary one."""
    if isinstance(value, Traced):
        return value.view(np.ndarray)
    if type(value) in (tuple, list):
        return type(value)(_plain(item) for item in value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _wrapped(value: Any, disturbance: Disturbance) -> Any:
    """The same results with every array traced."""
    if type(value) in (tuple, list):
        return type(value)(_wrapped(item, disturbance) for item in value)
    if type(value) is not np.ndarray and not isinstance(value, np.inexact):
        return value
    traced = np.asarray(value).view(Traced)
    traced.disturbance = disturbance
    return traced
