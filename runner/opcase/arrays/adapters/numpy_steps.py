"""Watching a NumPy reference compute, through a subclass of ndarray.

A step is one ufunc, or one function such as `einsum`. Values leave the trace through `np.asarray`,
Python's `math` or another library, and rejoin it as outsiders when they meet a traced array.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opcase.arrays.disturbance import (
    Disturbance,
    Kind,
    Notes,
    Origin,
    Ranking,
    Step,
    TieBreak,
    merged,
)
from opcase.arrays.dtypes import Array, name_of
from opcase.arrays.trees import flat, mapped

# The ufuncs that only choose a value or change its sign, and so never round.
_EXACT_UFUNCS = frozenset(
    {"maximum", "minimum", "fmax", "fmin", "clip", "negative", "positive", "absolute", "fabs"}
    | {"copysign", "sign", "conjugate", "floor", "ceil", "rint", "trunc", "heaviside"}
)
_COMPARISONS = ("less", "greater", "equal", "not_equal", "logical", "is")
_UFUNCS = {
    **dict.fromkeys(("add", "subtract"), Kind.ADD),
    **dict.fromkeys(("multiply", "square"), Kind.MULTIPLY),
    **dict.fromkeys(("matmul", "vecdot", "matvec", "vecmat"), Kind.PRODUCT),
    **dict.fromkeys(("exp", "exp2"), Kind.EXPONENTIAL),
    "divide": Kind.DIVIDE,
}
# The functions that compute without calling a ufunc on their argument. The others move values.
_FUNCTIONS = {
    **dict.fromkeys(("sum", "cumsum", "mean", "average", "trace", "bincount"), Kind.SUM),
    **dict.fromkeys(("nansum", "nanmean", "var", "std", "nanvar", "nanstd", "diff"), Kind.SUM),
    **dict.fromkeys(("dot", "vdot", "inner", "outer", "tensordot", "einsum"), Kind.PRODUCT),
    **dict.fromkeys(("kron", "cross", "cov", "corrcoef"), Kind.PRODUCT),
    **dict.fromkeys(("convolve", "correlate"), Kind.CONVOLUTION),
    **dict.fromkeys(("interp", "sinc"), Kind.FUNCTION),
    **dict.fromkeys(("prod", "cumprod", "polyval"), Kind.ROUTINE),
}
_ARITHMETIC_MODULES = ("numpy.fft", "numpy.linalg")
# Libraries make these functions from a constant: what they multiply the result by, or the operand.
_RESULT_FACTORS = {
    "log2": 1 / math.log(2),
    "log10": 1 / math.log(10),
    **dict.fromkeys(("degrees", "rad2deg"), 180 / math.pi),
    **dict.fromkeys(("radians", "deg2rad"), math.pi / 180),
}
_OPERAND_FACTORS = {"exp2": math.log(2)}


class Watch(NamedTuple):
    """What the traced arrays of one run share."""

    disturbance: Disturbance
    notes: Notes
    tie_break: TieBreak | None = None

    def traced(self, value: Any, origin: Origin) -> Any:
        """The same results with every array traced."""
        if type(value) in (tuple, list):
            return type(value)(self.traced(item, origin) for item in value)
        if type(value) is not np.ndarray and not isinstance(value, np.inexact):
            return value
        array = np.asarray(value).view(Traced)
        array.watch, array.origin = self, origin
        return array


class Traced(np.ndarray[Any, np.dtype[Any]]):
    """An array that reports each step it takes part in, and whose results do so too."""

    watch = Watch(Disturbance(), Notes())
    origin = Origin(False)

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Traced):
            self.watch, self.origin = source.watch, source.origin

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, compute = ufunc.__name__, getattr(ufunc, method)
        if method == "at" or name in _EXACT_UFUNCS or name.startswith(_COMPARISONS):
            return self._moved(compute, inputs, options)
        is_elementwise = method in ("__call__", "outer")
        kind = _UFUNCS.get(name, Kind.FUNCTION) if is_elementwise else Kind.SUM
        step = self._step(kind, inputs)
        operands = self._operands(step, with_constants=is_elementwise)
        if factor := _OPERAND_FACTORS.get(name):
            operands[0] = operands[0] * self._error_of(factor, step)
        result = compute(*operands, **_plain(options))
        if (factor := _RESULT_FACTORS.get(name)) and "out" not in options:
            result = result * self._error_of(factor, step)
        return self._finished(result, step)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        name, module = function.__name__, function.__module__ or ""
        if name in ("argsort", "argpartition"):
            return self._ranked(function, args, kwargs)
        if name not in _FUNCTIONS and not module.startswith(_ARITHMETIC_MODULES):
            return self._moved(function, args, kwargs)
        step = self._step(_FUNCTIONS.get(name, Kind.ROUTINE), args)
        result = function(*self._operands(step, with_constants=False), **_plain(kwargs))
        if function is np.mean and np.size(result):
            # A mean hides a constant: the count that it divides by.
            result = result / self._error_of(max(np.size(args[0]) / np.size(result), 1), step)
        return self._finished(result, step)

    # As methods, these would count their own sum and division as steps, or not be seen at all.
    def mean(self, *args: Any, **kwargs: Any) -> Any:
        return np.mean(self, *args, **kwargs)

    def var(self, *args: Any, **kwargs: Any) -> Any:
        return np.var(self, *args, **kwargs)

    def std(self, *args: Any, **kwargs: Any) -> Any:
        return np.std(self, *args, **kwargs)

    def dot(self, *args: Any, **kwargs: Any) -> Any:
        return np.dot(self, *args, **kwargs)

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        return np.argsort(self, *args, **kwargs)

    def argpartition(self, *args: Any, **kwargs: Any) -> Any:
        return np.argpartition(self, *args, **kwargs)

    def _moved(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        origins = [x.origin for x in flat([args, kwargs]) if isinstance(x, Traced)]
        result = function(*_plain(args), **_plain(kwargs))
        return self.watch.traced(result, merged(origins or [self.origin]))

    def _ranked(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        positions = self._moved(function, args, kwargs)
        names = ("a", "axis", "kind") if function is np.argsort else ("a", "kth", "axis")
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("stable") or given.get("kind") in ("stable", "mergesort"):
            return positions
        self.watch.notes.has_free_order = True
        if self.watch.tie_break:
            values, axis = np.asarray(self).reshape(positions.shape), given.get("axis", -1) or 0
            kths = np.sort(np.ravel(given.get("kth", [])) % max(values.shape[axis], 1))
            parts = tuple(int(start) for kth in kths for start in (kth, kth + 1))
            positions[...] = self.watch.tie_break(Ranking(values, self.origin, axis, False, parts))
        return positions

    def _step(self, kind: Kind, operands: Any) -> Step:
        origins = [x.origin if isinstance(x, Traced) else None for x in operands]
        if not any(origins):  # this array is in a list, or is where the result goes
            origins.append(self.origin)
        return Step(kind, list(operands), origins)

    def _operands(self, step: Step, with_constants: bool) -> list[Any]:
        disturbance, operands = self.watch.disturbance, _plain(step.operands)
        for at, (value, origin) in enumerate(zip(operands, step.origins, strict=False)):
            if isinstance(value, np.ndarray) and _is_float(value):
                self.watch.notes.has_outsiders |= origin is None
                operands[at] = disturbance.operand(value, at, step)
            elif with_constants and (
                isinstance(value, float | np.floating) or (type(value) is int and _is_float(self))
            ):
                changed = disturbance.constant(float(value), step)
                operands[at] = value if changed == value else changed
        return list(operands)

    def _error_of(self, constant: float, step: Step) -> float:
        """The factor by which the disturbance changes a constant."""
        return self.watch.disturbance.constant(constant, step) / constant

    def _finished(self, result: Any, step: Step) -> Any:
        if isinstance(result, np.inexact):
            result = np.array(result)
        if isinstance(result, np.ndarray) and result.size and result.flags.writeable:
            # np.vectorize and np.frompyfunc give Python's floats.
            if result.dtype == object and isinstance(result.flat[0], float):
                unboxed = result.astype(np.float64)
                self.watch.disturbance.change(unboxed, step)
                result[...] = unboxed
            elif _is_float(result):
                self.watch.disturbance.change(result, step)
        return self.watch.traced(result, step.origin)


def _is_float(values: Array) -> bool:
    return bool(values.size) and (values.dtype.kind in "fc" or name_of(values.dtype) == "bfloat16")


def _plain(value: Any) -> Any:
    """The same arguments with every traced array as an ordinary one."""
    return mapped(lambda x: x.view(np.ndarray) if isinstance(x, Traced) else x, value)
