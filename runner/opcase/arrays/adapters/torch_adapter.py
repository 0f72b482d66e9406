"""PyTorch's adapter."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from opcase.arrays.adapters.base import Adapter, Arithmetic, Computation, NoGradient, working_type
from opcase.arrays.adapters.torch_modes import Steps, Widening
from opcase.arrays.adapters.torch_tensors import dtype_name, from_host, to_host
from opcase.arrays.dtypes import Array
from opcase.arrays.spec import Shape
from opcase.options import HOST


@cache
def _place_for_references(device: str) -> str:
    """The host, unless PyTorch has this device and float64 on it."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except Exception:  # each backend that is missing raises another
        return HOST
    return device


class TorchAdapter(Adapter):
    """References run under dispatch modes, which see the steps of a backward pass too."""

    array_types = (torch.Tensor,)

    def dtype_of(self, array: Any) -> str:
        return dtype_name(array.dtype)

    def place_of(self, array: Any) -> tuple[int, Shape]:
        return array.data_ptr(), tuple(array.stride())

    def device_of(self, array: Any) -> str:
        return str(array.device)

    def strided(self, array: Any) -> Any:
        if array.is_nested:
            raise TypeError("a nested tensor, which has no one shape; pad it, or unbind it")
        if array.is_quantized:
            raise TypeError("a quantised tensor; give its int_repr() and its scale instead")
        if dtype_name(array.dtype) == "float4_e2m1fn_x2":
            return array.view(torch.uint8)
        return array if array.layout == torch.strided else array.to_dense()

    def to_host(self, array: Any) -> Array:
        return to_host(self.strided(array))

    def from_host(self, values: Array, device: str = HOST) -> Any:
        return from_host(values, device)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype))

    def copy(self, array: Any) -> Any:
        return array.clone()

    def dense(self, array: Any) -> Any:
        return array.contiguous()

    def view(self, memory: Any, start: int, shape: Shape, strides: Shape) -> Any:
        return memory.as_strided(shape, strides, memory.storage_offset() + start)

    def was_written(self, array: Any) -> bool:
        return bool(array._version)

    def zeros_like(self, array: Any) -> Any:
        return torch.zeros_like(array)

    def requires_gradient(self, array: Any) -> bool:
        return bool(array.requires_grad)

    def as_function(self, given: Any) -> Any:
        if isinstance(given, type) and issubclass(given, torch.autograd.Function):
            return _applying(given)
        return given

    @contextmanager
    def own_random_state(self, seed: int | None) -> Iterator[None]:
        # Asking a device that is not yet in use for its state would start it.
        generators = [torch.default_generator, *torch.cuda.default_generators]
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators if seed is not None else ():
                generator.manual_seed(seed or 0)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def run(
        self, compute: Computation, inputs: Mapping[str, Array], how: Arithmetic
    ) -> dict[str, Any]:
        device = _place_for_references(how.device)
        with ExitStack() as stack:
            stack.enter_context(self.allowing_gradients())
            stack.enter_context(torch.no_grad())
            tensors = {n: from_host(np.asarray(x, order="C"), device) for n, x in inputs.items()}
            if device != HOST:
                stack.enter_context(torch.device(device))
            if "torch._dynamo" in sys.modules:  # compiled code would hide its steps
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            widening = None
            if not how.as_written:
                working = working_type(inputs)
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(getattr(torch, working))
                widening = stack.enter_context(Widening(how.widened_types(working)))
            if how.disturbance:
                if widening:  # the fused attention would be a single step
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(Steps(how.disturbance, [tensors[n] for n in how.followed]))
            outputs = compute(tensors)
        for name, value in outputs.items():
            if isinstance(value, torch.Tensor):
                outputs[name] = self.to_host(widening.unrounded(value) if widening else value)
        return outputs

    def allowing_gradients(self) -> AbstractContextManager[Any]:
        return torch.inference_mode(False)

    def differentiate(
        self,
        function: Callable[[list[Any]], list[Any]],
        inputs: Sequence[Any],
        incoming: Sequence[Any | None],
    ) -> tuple[list[Any], list[Any]]:
        with torch.enable_grad():
            tracked = list(map(_tracked, inputs))
            # Edges stay valid when a tensor is overwritten, and keep the modes on in `grad`.
            sources = [get_gradient_edge(x) for x in tracked]
            outputs = function(tracked)
            pairs = [
                (get_gradient_edge(output), gradient)
                for output, gradient in zip(outputs, incoming, strict=True)
                if gradient is not None and getattr(output, "requires_grad", False)
            ]
        if not pairs:
            raise NoGradient("no output has a grad_fn")
        # The backward pass may overwrite what it saved.
        values = [y.detach().clone() if isinstance(y, torch.Tensor) else y for y in outputs]
        edges, gradients = zip(*pairs, strict=True)
        return values, list(torch.autograd.grad(edges, sources, gradients, allow_unused=True))


def _tracked(tensor: torch.Tensor) -> Any:
    anchor = torch.empty(0, requires_grad=True)
    return _Tracked.apply(tensor.detach(), anchor)  # type: ignore[no-untyped-call]


class _Tracked(torch.autograd.Function):
    """Gives a tensor a history where it lies. A leaf could not be changed in place."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        return None, None


def _applying(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` takes no keywords, so they are put in the places that `forward` has for them."""
    signature = inspect.signature(function.forward)
    if function.setup_context is torch.autograd.Function.setup_context:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])

    def apply(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return function.apply(*bound.args)  # type: ignore[no-untyped-call]

    apply.__name__ = apply.__qualname__ = function.__name__
    vars(apply).update(__signature__=signature, __wrapped__=function.forward)
    return apply
