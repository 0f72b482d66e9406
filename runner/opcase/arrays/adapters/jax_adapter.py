"""JAX's adapter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from opcase.arrays.adapters.base import Adapter, Arithmetic, Computation, working_type
from opcase.arrays.adapters.jax_interpreter import Interpreter, Value
from opcase.arrays.adapters.limits import limits_as_written
from opcase.arrays.disturbance import Kind, Origin
from opcase.arrays.dtypes import DTYPES, INTEGERS, Array, name_of
from opcase.faults import IfValid
from opcase.options import HOST, split_device


class JaxAdapter(Adapter):
    """A reference is traced to a jaxpr, which is then run one primitive at a time."""

    array_types = (jax.Array,)
    has_views = False

    def dtype_of(self, array: Any) -> str:
        return str(array.dtype)

    def from_host(self, values: Array, device: str = HOST) -> Any:
        with _x64(True):  # or JAX would silently narrow 64-bit values
            return jax.device_put(values.copy(), _device(device))

    @contextmanager
    def own_random_state(self, seed: int | None) -> Iterator[None]:
        yield  # it has none

    def run(
        self, compute: Computation, inputs: Mapping[str, Array], how: Arithmetic
    ) -> dict[str, Any]:
        is_x64 = working_type(inputs) == "float64"
        if how.as_written:
            is_x64 = jax.config.jax_enable_x64 or any(map(_is_double, inputs.values()))
        device, interpreter = _device(how.device), Interpreter(how, working_type(inputs))
        is_reduced = _has_reduced_products(device)
        with ExitStack() as stack:
            stack.enter_context(_x64(is_x64))
            stack.enter_context(jax.default_matmul_precision("highest"))
            stack.enter_context(
                limits_as_written(jax.numpy, how.notes.asked_limits, how.as_written)
            )
            if device:
                stack.enter_context(jax.default_device(device))
            arrays = {name: jax.numpy.array(values) for name, values in inputs.items()}
            outputs = _interpreted(compute, arrays, interpreter, how)
        if is_reduced:
            how.notes.reduced_products = dict.fromkeys((Kind.PRODUCT, Kind.CONVOLUTION), "tf32")
        return {n: np.array(x) if isinstance(x, jax.Array) else x for n, x in outputs.items()}

    def differentiate(
        self,
        function: Callable[[list[Any]], list[Any]],
        inputs: Sequence[Any],
        incoming: Sequence[Any | None],
    ) -> tuple[list[Any], list[Any]]:
        wanted = [at for at, gradient in enumerate(incoming) if gradient is not None]

        def forward(arrays: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = function(arrays)
            return [outputs[at] for at in wanted], outputs

        _, pull_back, outputs = jax.vjp(forward, list(inputs), has_aux=True)
        given: list[Any] = list(incoming)
        (gradients,) = pull_back([given[at].astype(outputs[at].dtype) for at in wanted])
        return outputs, gradients


def _interpreted(
    compute: Computation, arrays: dict[str, Any], interpreter: Interpreter, how: Arithmetic
) -> dict[str, Any]:
    how.notes.has_thresholds = True  # a loop or a branch is one step, and may hide some
    # Integers stay concrete, so that a reference may slice by them.
    floats = [name for name, array in arrays.items() if str(array.dtype) not in INTEGERS]
    trace = jax.make_jaxpr(
        lambda *values: compute(arrays | dict(zip(floats, values, strict=True))), return_shape=True
    )
    with IfValid() as tracing:
        closed, shapes = trace(*(arrays[name] for name in floats))
    if tracing.error:
        # It may branch on its values. It then keeps its casts, which the judge notices.
        how.notes.is_opaque = True
        with jax.disable_jit():
            return compute(arrays)
    given = [Value(arrays[n], Origin(n in how.narrow_inputs, is_input=True)) for n in floats]
    values = interpreter.run(closed, given)
    results: dict[str, Any] = jax.tree.unflatten(
        jax.tree.structure(shapes), [value.true_array for value in values]
    )
    return results


def _has_reduced_products(device: Any) -> bool:
    """On a GPU, JAX computes float32 products in TF32 unless it is told not to."""
    platform = (device or jax.devices()[0]).platform
    asked = jax.config.jax_default_matmul_precision
    return bool(platform == "gpu" and asked not in ("highest", "float32"))


def _is_double(values: Array) -> bool:
    name = name_of(values.dtype)
    return name not in INTEGERS and DTYPES[name].part.bits == 64


def _device(name: str) -> Any:
    """None stands for JAX's default device, which is also the place if JAX lacks this one."""
    kind, index = split_device(name)
    try:
        return None if name == HOST else jax.devices(kind)[index]
    except (RuntimeError, IndexError):
        return None


@contextmanager
def _x64(is_on: bool) -> Iterator[None]:
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", is_on)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)
