"""Two dispatch modes for a PyTorch reference: one keeps it wide, and one disturbs its steps."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opcase.arrays.adapters.torch_tensors import dtype_name, from_host, to_host
from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import NAMES, Array
from opcase.arrays.trees import flat, mapped
from opcase.errors import DeclarationError
from opcase.faults import IfValid

# The ops that only choose values, move them or change their sign, and so never round.
_EXACT = frozenset(
    {"clone", "copy", "_to_copy", "cat", "stack", "repeat", "flip", "roll", "tril", "triu"}
    | {"_unsafe_view", "constant_pad_nd", "reflection_pad2d", "replication_pad2d", "im2col"}
    | {"index", "index_select", "gather", "embedding", "masked_select", "masked_fill", "where"}
    | {"max", "min", "amax", "amin", "maximum", "minimum", "sort", "topk", "clamp", "clamp_min"}
    | {"relu", "hardtanh", "abs", "neg", "sign", "floor", "ceil", "round", "trunc", "fill", "zero"}
    | {"max_pool2d_with_indices", "max_pool3d_with_indices", "threshold_backward"}
    | {"slice_backward", "select_backward", "nll_loss_backward", "_local_scalar_dense"}
    | {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_full"}
    | {"lt", "le", "gt", "ge", "eq", "ne", "argmax", "argmin", "isnan", "isinf"}
)
# The fused ops that a kernel may well compute in steps. PyTorch's decompositions have the steps.
_FUSED = frozenset(
    {"gelu", "silu", "mish", "softplus", "elu", "hardswish", "glu", "logsumexp", "lerp"}
    | {"gelu_backward", "silu_backward", "mish_backward", "softplus_backward", "glu_backward"}
    | {"sigmoid_backward", "tanh_backward", "addmm", "baddbmm", "addcmul", "addcdiv"}
    | {"_softmax", "_safe_softmax", "_log_softmax"}
    | {"_softmax_backward_data", "_log_softmax_backward_data"}
    | {"native_layer_norm", "native_group_norm", "native_batch_norm"}
    | {"native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"}
    | {"mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits"}
)
_SUMS = ("add", "sub", "rsub")
_WITH_CONSTANTS = (*_SUMS, "mul", "div")


class _Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """What the two modes share."""

    # Without this, torch.cond and flex_attention raise.
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op imports the compiler, which takes seconds."""
        return False


def _name_of(op: Any) -> str:
    """Without its overload, and the same for the form that works in place."""
    return str(op.__name__).partition(".")[0].removesuffix("_")


class Widening(_Mode):
    """Gives every op wide tensors, and makes it answer in a wide type whatever it is asked for."""

    def __init__(self, wide_types: Mapping[str, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._wide = {getattr(torch, a): getattr(torch, b) for a, b in wide_types.items()}
        # By a tensor's id: the tensor, to keep that id taken, and its wide copy or source.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._sources: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype:
            if args[0].is_floating_point() and args[0].itemsize > max(args[1].itemsize, 2):
                raise DeclarationError("the reference reads the bits of a float, with .view(dtype)")
            return op(*args)
        args, kwargs = mapped(self._widened, (args, kwargs or {}))
        result = op(*args, **kwargs)
        if _name_of(op) == "_to_copy" and dtype_name(result.dtype).startswith("float8"):
            self._sources[id(result)] = result, args[0].clone()
        return result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._wide.get(value, value)
        if not isinstance(value, torch.Tensor) or value.dtype not in self._wide:
            return value
        # One copy for the whole run, since the reference may write to it.
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.detach().to(self._wide[value.dtype])
        return self._copies[id(value)][1]

    def unrounded(self, output: torch.Tensor) -> torch.Tensor:
        """An output's true value. One of 8 bits is judged by what it is the rounding of."""
        known = self._sources.get(id(output)) or self._copies.get(id(output))
        return known[1] if known else output


class Steps(_Mode):
    """Hands each op that depends on the followed tensors to a disturbance."""

    def __init__(self, disturbance: Disturbance, followed: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._disturbance = disturbance
        # Storages, so that views are followed too.
        self._followed = weakref.WeakSet(tensor.untyped_storage() for tensor in followed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(op)
        if getattr(op, "is_view", False) or not any(map(self._follows, flat((args, kwargs)))):
            return op(*args, **kwargs)
        if name in _EXACT or torch.Tag.inplace_view in getattr(op, "tags", ()):
            result = op(*args, **kwargs)
            if name == "_to_copy" and result.itemsize < args[0].itemsize:
                self._disturb(result)
        elif name in _FUSED and op in decomposition_table and args[0].itemsize > 2:
            result = self._in_steps(op, args, kwargs)
        else:
            result = self._step(op, name, args, kwargs)
        self._followed.update(t.untyped_storage() for t in flat(result) if _is_strided(t))
        return result

    def _follows(self, value: Any) -> bool:
        return _is_strided(value) and value.untyped_storage() in self._followed

    def _in_steps(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The values come from the steps, and all else about the result from the op itself."""
        stepwise = None
        with self, IfValid():  # a decomposition need not take all that its op does
            # Copies, or a running mean would be updated twice.
            copies = mapped(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, args)
            stepwise = decomposition_table[op](*copies, **kwargs)
        result = op(*args, **kwargs)
        for tensor, values in zip(flat(result), flat(stepwise), strict=False):
            if _is_float(tensor) and _is_float(values) and tensor.shape == values.shape:
                tensor.data.copy_(values)
        return result

    def _step(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        # The first argument of an op that works in place is its result, and no mere operand.
        first = int(str(op.__name__).partition(".")[0].endswith("_"))
        has_constants = name in _WITH_CONSTANTS and _is_float(args[0])
        operands = [*args[:first], *(self._operand(x, has_constants) for x in args[first:])]
        if name == "div" and _is_float(operands[1]):
            operands[1] = _through(self._disturbance.divisor, operands[1])
        addends: tuple[Any, ...] = ()
        if name in _SUMS:
            addends = tuple(_values(x) if isinstance(x, torch.Tensor) else x for x in operands[:2])
        result = op(*operands, **kwargs)
        if name == "mean" and result.numel():
            # A mean hides a constant: the count that it divides by.
            count = max(args[0].numel() / result.numel(), 1)
            result.data.mul_(count / self._disturbance.constant(count))
        for tensor in flat(result):
            self._disturb(tensor, addends)
        return result

    def _operand(self, value: Any, may_be_constant: bool) -> Any:
        if _is_float(value) and not self._follows(value):
            return _through(self._disturbance.outsider, value)
        if may_be_constant and type(value) in (int, float):
            return self._disturbance.constant(float(value))
        return value

    def _disturb(self, tensor: Any, addends: tuple[Any, ...] = ()) -> None:
        if _is_float(tensor):
            tensor.data.copy_(_through(lambda x: self._disturbance.result(x, addends), tensor))


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _is_float(value: Any) -> bool:
    """Whether it is a tensor with float elements that a disturbance can take."""
    if not (_is_strided(value) and value.numel() and value.itemsize > 1):
        return False
    return (value.is_floating_point() or value.is_complex()) and dtype_name(value.dtype) in NAMES


def _values(tensor: torch.Tensor) -> Array:
    """Copying is no step of the reference, so the modes must not see it."""
    with _disable_current_modes():
        return to_host(tensor)


def _through(change: Callable[[Array], Array], tensor: torch.Tensor) -> torch.Tensor:
    values = _values(tensor)
    changed = change(values)
    if changed is values:
        return tensor
    values[...] = changed
    return from_host(values, tensor.device)
