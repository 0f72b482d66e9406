"""Running a jaxpr in wider types than it names, and disturbing its steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.disturbance import Kind, Origin, Step, merged

# The primitives that only call a jaxpr, and the parameters that may hold it.
_CALLS = frozenset(
    {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
)
_CALLED = ("jaxpr", "call_jaxpr", "fun_jaxpr")
_DTYPE_PARAMS = ("dtype", "new_dtype", "preferred_element_type")
# Any other primitive has a parameter for its axes or its body.
_ELEMENTWISE_PARAMS = {"accuracy", "y"}
# The primitives that only choose values, move them or change their sign, and so never round.
_EXACT = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "pad", "split"}
    | {"slice", "dynamic_slice", "dynamic_update_slice", "gather", "select_n", "copy"}
    | {"max", "min", "reduce_max", "reduce_min", "clamp", "sort", "top_k", "stop_gradient"}
    | {"abs", "neg", "sign", "floor", "ceil", "round", "lt", "le", "gt", "ge", "eq", "ne"}
    | {"convert_element_type", "argmax", "argmin", "is_finite"}
)
_KINDS = {
    **dict.fromkeys(("add", "add_any", "sub"), Kind.ADD),
    **dict.fromkeys(("reduce_sum", "cumsum", "scatter-add"), Kind.SUM),
    **dict.fromkeys(("exp", "exp2"), Kind.EXPONENTIAL),
    "mul": Kind.MULTIPLY,
    "div": Kind.DIVIDE,
    "dot_general": Kind.PRODUCT,
    "conv_general_dilated": Kind.CONVOLUTION,
}
_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Value(NamedTuple):
    """What a variable of a jaxpr holds."""

    array: Any
    # None unless it depends on an input.
    origin: Origin | None = None
    # After a cast that is a part of the function: what it is the rounding of.
    source: Any = None

    @property
    def true_array(self) -> Any:
        return self.array if self.source is None else self.source


class Interpreter:
    """A loop or a branch is one step, though it computes in the wide types too."""

    def __init__(self, how: Arithmetic, working: str) -> None:
        self._wide = {} if how.as_written else how.widened_types(working)
        self._disturbance, self._notes, self._kept_casts = (
            how.disturbance,
            how.notes,
            how.kept_casts,
        )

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
        origins = [operand.origin for operand in operands]
        origin = merged(origins) if any(origins) else None
        arrays = [operand.array for operand in operands]
        if name == "convert_element_type":
            return [self._cast(equation, arrays[0], origin)]
        if origin and self._disturbance and name not in _EXACT:
            is_elementwise = equation.params.keys() <= _ELEMENTWISE_PARAMS
            other = Kind.FUNCTION if is_elementwise else Kind.ROUTINE
            step = Step(_KINDS.get(name, other), arrays, origins)
            given = [self._operand(operand, at, step) for at, operand in enumerate(operands)]
            results = [self._changed(result, step) for result in self._bind(equation, given)]
            return [Value(result, step.origin) for result in results]
        return [Value(result, origin) for result in self._bind(equation, arrays)]

    def _cast(self, equation: Any, source: Any, origin: Origin | None) -> Value:
        """A cast to a type that is narrower than the inputs' is a part of the function."""
        asked = str(equation.params["new_dtype"])
        if self._wide and origin and (asked in self._kept_casts or asked.startswith("float8")):
            self._notes.kept_casts |= {asked} & self._kept_casts
            return Value(self._widened(source.astype(asked)), origin, source)
        (result,) = self._bind(equation, [source])
        if origin and result.dtype.itemsize == 2 < source.itemsize:
            result = self._changed(result, Step(Kind.FUNCTION, [source], [origin]))
        return Value(result, origin)

    def _operand(self, operand: Value, at: int, step: Step) -> Any:
        if not (self._disturbance and _is_float(operand.array)):
            return operand.array
        values = np.asarray(operand.array)
        if operand.origin or values.ndim or values.dtype.kind == "c":
            self._notes.has_outsiders |= operand.origin is None
            changed = self._disturbance.operand(values, at, step)
        else:
            changed = self._disturbance.constant(float(values), step)
        return jax.numpy.asarray(changed, values.dtype)

    def _changed(self, result: Any, step: Step) -> Any:
        if not (self._disturbance and _is_float(result)):
            return result
        values = np.array(result)
        self._disturbance.change(values, step)
        return jax.numpy.asarray(values)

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


def _is_float(array: Any) -> bool:
    return str(array.dtype) in _FLOATS and array.size > 0
