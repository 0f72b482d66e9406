"""What the families share: type names, and kernels that take the signature as their guard."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

import opcase

if TYPE_CHECKING:
    import torch

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# What a portable reference computes with: a NumPy array or a PyTorch tensor.
AnyArray: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Inputs: TypeAlias = dict[str, str | opcase.Tensor]
Outputs: TypeAlias = Mapping[str, Array]
# How a translator in torch_calls.py or onnx_nodes.py reports a call of one of our ops:
# record(op, inputs, params={}, layouts={}, outputs={}), each a dict by name.
Record: TypeAlias = Callable[..., None]

FLOATS_TO_32 = ("float32", "float16", "bfloat16")
FLOATS = (*FLOATS_TO_32, "float64")

Function = TypeVar("Function", bound=Callable[..., Any])


def present(spec: opcase.Spec, name: str) -> opcase.TensorSpec:
    tensor = spec.get(name)
    if tensor is None:
        raise opcase.BadParam(f"{name} is missing")
    return tensor


def in_place(translate: Callable[..., None]) -> Callable[..., None]:
    """The translator of a call such as sqrt_, from that of sqrt."""
    return lambda record, x, *rest, **keywords: translate(record, x, *rest, **keywords, out=x)


def written(name: str, out: Any, like: Any) -> dict[str, Any]:
    """A call's `out` as an op's output, unless PyTorch would first resize it or cast to it."""
    fits = out is not None and (out.shape, out.dtype) == (like.shape, like.dtype)
    return {name: out} if fits else {}


def with_absent(inputs: list[Any], count: int) -> list[Any]:
    """An ONNX node's inputs, with None for the optional ones that it leaves off the end."""
    return inputs + [None] * (count - len(inputs))


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        scalar: type[np.generic] = ml_dtypes.bfloat16
        return np.dtype(scalar)
    return np.dtype(name)


def is_numpy(values: AnyArray) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def peak_along(values: AnyArray, axis: int) -> AnyArray:
    """The maximum, with the axis kept. It is -inf for an empty axis, where `max` would raise."""
    xp = opcase.namespace(values)
    if values.shape[axis] == 0:
        return xp.full_like(xp.sum(values, axis=axis, keepdims=True), -math.inf)
    return xp.max(values, axis=axis, keepdims=True)


def working(array: Array) -> Array:
    """16-bit floats as float32, which is what kernels compute them in."""
    is_short_float = array.dtype.itemsize == 2 and array.dtype.kind not in "iu"
    return array.astype(np.float32) if is_short_float else array


def torch_working(tensor: "torch.Tensor") -> "torch.Tensor":
    """As `working`, for a PyTorch tensor."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 2 else tensor


def numpy_kernel(op: str, *outputs: str, **declaration: Any) -> Callable[[Function], Function]:
    """Register a guarded `numpy` kernel that returns `outputs`.

    It gets 16-bit floats as float32, and its results are rounded to the outputs' dtypes.
    """

    def run(function: Function, inputs: Any, spec: opcase.Spec, keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            results = function(*(x if x is None else working(x) for x in inputs), **keywords)
            if len(outputs) == 1:
                results = (results,)
            return tuple(
                np.asarray(result, dtype_named(tensor.dtype)) if (tensor := spec[name]) else None
                for name, result in zip(outputs, results, strict=True)
            )

    return _guarded(op, "numpy", run, declaration)


def torch_kernel(op: str, **declaration: Any) -> Callable[[Function], Function]:
    """Register a guarded `torch` kernel. Its tensors are passed on as they are."""

    def run(function: Function, inputs: Any, spec: opcase.Spec, keywords: Any) -> Any:
        return function(*inputs, **keywords)

    return _guarded(op, "torch", run, {"framework": "torch", **declaration})


def _guarded(
    op: str, backend: str, run: Callable[..., Any], declaration: dict[str, Any]
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        arguments = inspect.signature(function).parameters.values()
        wanted = [argument.name for argument in arguments if argument.kind is argument.KEYWORD_ONLY]

        def kernel(*inputs: Any, spec: opcase.Spec, **params: Any) -> Any:
            opcase.validate(op, spec, **params)
            offered = {"spec": spec, **params}
            return run(function, inputs, spec, {name: offered[name] for name in wanted})

        # Reports name the function, but the runner must see the wrapper's arguments.
        signature = inspect.signature(kernel)
        functools.update_wrapper(kernel, function)
        kernel.__dict__["__signature__"] = signature
        opcase.kernel(op, backend, guards=True, **declaration)(kernel)
        return function

    return register
