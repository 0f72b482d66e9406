"""PyTorch's adapter."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from opcase.arrays.adapters.base import Adapter, Arithmetic, Computation, NoGradient, working_type
from opcase.arrays.adapters.limits import limits_as_written, replaced
from opcase.arrays.adapters.torch_fused import rms_norm
from opcase.arrays.adapters.torch_mode import Reference, is_slow_in_products
from opcase.arrays.adapters.torch_precision import full_precision, reduced_products
from opcase.arrays.adapters.torch_tensors import (
    can_stay,
    dense_copy,
    dtype_name,
    from_host,
    placed,
    to_host,
)
from opcase.arrays.dtypes import Array
from opcase.arrays.spec import Shape
from opcase.options import HOST

# With fewer elements, watching each op would cost more than it saves.
_LEAST_SLOW = 1 << 14


@cache
def _place_for_references(device: str) -> str:
    """The host, unless PyTorch has this device and float64 on it."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except Exception:  # each backend that is missing raises another
        return HOST
    return device


class TorchAdapter(Adapter):
    """References keep their tensors on the kernel's device, if that has float64."""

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

    def kept(self, array: Any) -> Any:
        array, device = self.strided(array), str(array.device)
        is_plain = type(array) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and can_stay(self.dtype_of(array)) and _place_for_references(device) == device:
            with self.allowing_gradients():
                return dense_copy(array)
        return to_host(array)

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

    def place_for_references(self, device: str) -> str:
        return _place_for_references(device)

    def placed(self, values: Array, device: str) -> Any:
        with self.allowing_gradients():
            return placed(values, _place_for_references(device))

    def run(
        self, compute: Computation, inputs: Mapping[str, Any], how: Arithmetic
    ) -> dict[str, Any]:
        device, working = _place_for_references(how.device), working_type(inputs)
        with self.allowing_gradients(), torch.no_grad():
            tensors = {name: _ordinary(placed(x, device)) for name, x in inputs.items()}
            mode = Reference(how, tensors, working)
            with ExitStack() as stack:
                _set_up(stack, how, device, working)
                stack.enter_context(_watching(mode, how, tensors, working))
                outputs = compute(tensors)
            if mode.products and not how.disturbance and "float32" in how.input_dtypes:
                how.notes.reduced_products = reduced_products(device, mode.products)
            return {name: self._kept(mode, value, device) for name, value in outputs.items()}

    def _kept(self, mode: Reference, output: Any, device: str) -> Any:
        """A copy, since a reference may hand out the same buffer again."""
        if not isinstance(output, torch.Tensor):
            return output
        return dense_copy(self.strided(mode.unrounded(output))).to(device)

    def allowing_gradients(self) -> AbstractContextManager[Any]:
        return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()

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
                (output, gradient)
                for output, gradient in zip(outputs, incoming, strict=True)
                if gradient is not None and getattr(output, "requires_grad", False)
            ]
            if not pairs:
                raise NoGradient("no output has a grad_fn")
            loss = get_gradient_edge(_loss(*zip(*pairs, strict=True)))
        # The backward pass may overwrite what it saved.
        values = [y.detach().clone() if isinstance(y, torch.Tensor) else y for y in outputs]
        return values, list(torch.autograd.grad([loss], sources, allow_unused=True))


@contextmanager
def _watching(
    mode: Reference, how: Arithmetic, tensors: Mapping[str, torch.Tensor], working: str
) -> Iterator[None]:
    """The mode takes longer than a small op does, so a run that has no need of it goes without."""
    notes, is_traced = how.notes, how.disturbance or how.tie_break or how.differentiate
    if how.as_written and not (is_traced or how.vets):
        is_slow = any(is_slow_in_products(x) and x.numel() >= _LEAST_SLOW for x in tensors.values())
        with mode if is_slow else nullcontext():
            yield
    elif how.as_written or is_traced or working != "float64" or notes.needs_watching:
        with mode:
            yield
    elif notes.needs_watching is None:
        notes.needs_watching = True  # which stands if it raises, as for lack of memory
        with mode:
            yield
        notes.needs_watching = mode.was_needed
    else:
        yield


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """One that was made in the caller's inference mode could not be differentiated."""
    return tensor.clone() if tensor.is_inference() else tensor


def _set_up(stack: ExitStack, how: Arithmetic, device: str, working: str) -> None:
    """PyTorch's settings for one run of a reference."""
    if device != HOST:
        stack.enter_context(torch.device(device))
    if "torch._dynamo" in sys.modules:  # compiled code would hide its steps
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(limits_as_written(torch, how.notes.asked_limits, how.as_written))
    if how.as_written or working == "float32":
        stack.enter_context(full_precision(device))
    if how.as_written:
        return
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(getattr(torch, working))
    if "float64" not in how.input_dtypes:
        norm = rms_norm if how.disturbance else torch.rms_norm
        stack.enter_context(replaced(torch, "rms_norm", partial(_with_single_eps, norm)))
    if how.disturbance:  # the fused attention would be a single step
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))


def _with_single_eps(
    norm: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    """Its default is the eps of the type that it computes in, and that is asked for in C++."""
    return norm(input, normalized_shape, weight, 2.0**-23 if eps is None else eps)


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


def _loss(outputs: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]) -> Any:
    return _Loss.apply(incoming, *outputs)  # type: ignore[no-untyped-call]


class _Loss(torch.autograd.Function):
    """A scalar with the given gradients. Passing those to `grad` would import SymPy, for 0.3 s."""

    @staticmethod
    def forward(ctx: Any, incoming: Sequence[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.incoming = incoming
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.incoming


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
