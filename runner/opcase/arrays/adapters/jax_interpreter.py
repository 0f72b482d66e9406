"""Running a jaxpr in wider types than it names, and disturbing its steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import Array

# The primitives that only call a jaxpr, and the parameters that may hold it.
_CALLS = frozenset(
    {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
)
_CALLED = ("jaxpr", "call_jaxpr", "fun_jaxpr")
_DTYPE_PARAMS = ("dtype", "new_dtype", "preferred_element_type")
# The primitives that only choose values, move them or change their sign, and so never round.
_EXACT = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "pad", "split"}
    | {"slice", "dynamic_slice", "dynamic_update_slice", "gather", "select_n", "copy"}
    | {"max", "min", "reduce_max", "reduce_min", "clamp", "sort", "top_k", "stop_gradient"}
    | {"abs", "neg", "sign", "floor", "ceil", "round", "lt", "le", "gt", "ge", "eq", "ne"}
    | {"convert_element_type", "argmax", "argmin", "is_finite"}
)
_SUMS = ("add", "add_any", "sub")
_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Value(NamedTuple):
    """What a variable of a jaxpr holds."""

    array: Any
    # Whether it depends on a followed input.
    is_followed: bool = False
    # For a float of 8 bits: what it is the rounding of.
    source: Any = None

    @property
    def true_array(self) -> Any:
        return self.array if self.source is None else self.source


class Interpreter:
    """A loop or a branch is one step, though it computes in the wide types too."""

    def __init__(self, wide_types: Mapping[str, str], disturbance: Disturbance | None) -> None:
        self._wide, self._disturbance = wide_types, disturbance

    def run(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = _parts(program)
        known: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            known[variable] = Value(self._widened(constant))

        def read(variable: Any) -> Value:
            if isinstance(variable, Literal):
                return Value(self._widened(np.asarray(variable.val, variable.aval.dtype)))
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _widened(self, array: Any) -> Any:
        wide = self._wide.get(str(getattr(array, "dtype", "")))
        return array.astype(wide) if wide else array

    def _apply(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name in _CALLS:
            called = next(equation.params[key] for key in _CALLED if key in equation.params)
            return self.run(called, operands)
        arrays = [operand.array for operand in operands]
        is_followed = any(operand.is_followed for operand in operands)
        if is_followed and self._disturbance and name not in _EXACT:
            results = self._step(equation, operands, self._disturbance)
        else:
            results = self._bind(equation, arrays)
        if name == "convert_element_type":
            (result,) = results
            if self._wide and str(result.dtype).startswith("float8"):
                return [Value(result, is_followed, arrays[0])]
            if is_followed and self._disturbance and result.dtype.itemsize < arrays[0].itemsize:
                results = [_disturbed(self._disturbance, result, ())]
        return [Value(result, is_followed) for result in results]

    def _step(self, equation: Any, operands: list[Value], disturbance: Disturbance) -> list[Any]:
        name = equation.primitive.name
        arrays = [_operand(disturbance, operand) for operand in operands]
        if name == "div" and np.ndim(arrays[1]):
            arrays[1] = _through(disturbance.divisor, arrays[1])
        addends = tuple(map(np.asarray, arrays)) if name in _SUMS else ()
        return [_disturbed(disturbance, result, addends) for result in self._bind(equation, arrays)]

    def _bind(self, equation: Any, arrays: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name == "bitcast_convert_type":  # which needs the very types that it names
            arrays = [arrays[0].astype(equation.invars[0].aval.dtype)]
        elif self._wide:
            params = {key: self._param(key, value) for key, value in params.items()}
        results = primitive.bind(*arrays, **params)
        return list(map(self._widened, results if primitive.multiple_results else [results]))

    def _param(self, key: str, value: Any) -> Any:
        if key in _DTYPE_PARAMS and str(value) in self._wide:
            return np.dtype(self._wide[str(value)])
        if type(value) is tuple:
            return tuple(self._param("", item) for item in value)
        if isinstance(value, Jaxpr | ClosedJaxpr) and self._names_narrow_types(value):
            return self._retraced(value)
        return value

    def _names_narrow_types(self, program: Any) -> bool:
        jaxpr, _ = _parts(program)
        variables = [*jaxpr.invars, *(v for equation in jaxpr.eqns for v in equation.outvars)]
        return any(str(getattr(each.aval, "dtype", "")) in self._wide for each in variables)

    def _retraced(self, program: Any) -> Any:
        """The body of a loop, a branch or a scatter, in the wide types."""
        types = [variable.aval for variable in _parts(program)[0].invars]
        wide = [jax.ShapeDtypeStruct(t.shape, self._wide.get(str(t.dtype), t.dtype)) for t in types]
        closed = jax.make_jaxpr(
            lambda *arrays: [each.array for each in self.run(program, list(map(Value, arrays)))]
        )(*wide)
        return closed if isinstance(program, ClosedJaxpr) else closed.jaxpr


def _parts(program: Any) -> tuple[Any, Sequence[Any]]:
    return (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, ())


def _operand(disturbance: Disturbance, operand: Value) -> Any:
    if operand.is_followed:
        return operand.array
    if np.ndim(operand.array) or np.iscomplexobj(operand.array):
        return _through(disturbance.outsider, operand.array)
    return _through(lambda number: np.array(disturbance.constant(float(number))), operand.array)


def _disturbed(disturbance: Disturbance, array: Any, addends: tuple[Any, ...]) -> Any:
    return _through(lambda values: disturbance.result(values, addends), array)


def _through(change: Callable[[Array], Array], array: Any) -> Any:
    if str(array.dtype) not in _FLOATS or not array.size:
        return array
    return jax.numpy.asarray(change(np.asarray(array)), array.dtype)
