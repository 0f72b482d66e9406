"""The dispatch mode under which a PyTorch reference runs. It sees a backward pass too."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.adapters.torch_ops import Traits, traits_of
from opcase.arrays.adapters.torch_steps import Steps
from opcase.arrays.adapters.torch_tensors import dtype_name, from_host, to_host
from opcase.arrays.adapters.torch_vetting import vet
from opcase.arrays.adapters.torch_wide_forms import WIDE_FORMS
from opcase.arrays.disturbance import PRODUCTS, Kind, Ranking
from opcase.arrays.trees import mapped
from opcase.errors import DeclarationError
from opcase.faults import machine_fault
from opcase.machine import machine_memory
from opcase.options import byte_size

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_VIEW_AS_DTYPE = torch.ops.aten.view.dtype
# These take values only in the dtype of the tensor that they write to.
_STORES = frozenset({"index_put", "_index_put_impl", "index_copy", "scatter", "masked_scatter"})


def _widened_code(value: Any, dtype: torch.dtype) -> Any:
    """An 8-bit cache has been widened, and so must be the codes that are stored in it."""
    is_code = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1
    return value.to(dtype) if is_code else value


def _check_room(size: int) -> None:
    """Linux grants more than it has, and kills the process later. Scores need several copies."""
    if size > machine_memory() // 4:
        raise MemoryError(f"a product of {byte_size(size)} is over a quarter of the memory")


def is_slow_in_products(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float16, torch.bfloat16)


def _product_as_written(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A CPU may take a hundred times as long in 16 bits, though it sums in float32 either way."""
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    dtype = tensors[0].dtype if tensors else None
    if not (tensors and all(is_slow_in_products(x) and x.dtype == dtype for x in tensors)):
        return op(*args, **kwargs)
    result = op(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    return mapped(lambda x: x.to(dtype) if isinstance(x, torch.Tensor) else x, result)


class Reference(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives every op wide tensors, makes it answer in a wide type, and traces it if asked to."""

    # Without this, torch.cond and flex_attention raise.
    supports_higher_order_operators = True

    def __init__(self, how: Arithmetic, inputs: Mapping[str, torch.Tensor], working: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._how, self._notes = how, how.notes
        wide_types = {} if how.as_written else how.widened_types(working)
        self._wide = {getattr(torch, a): getattr(torch, b) for a, b in wide_types.items()}
        self._kept_casts = {getattr(torch, name) for name in how.kept_casts & wide_types.keys()}
        self._steps = Steps(how, inputs, self) if how.disturbance else None
        # By a tensor's id: the tensor, to keep that id taken, and its wide copy or source.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._sources: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # The kinds of product that it has computed.
        self.products: set[Kind] = set()
        # Whether the run would not have been the same, or as safe, without it.
        self.was_needed = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(op), kwargs or {}
        if traits.is_view:
            is_plain = args[0].dtype not in self._wide and op is not _VIEW_AS_DTYPE
            return op(*args, **kwargs) if is_plain else self._view(op, args, kwargs)
        if traits.name == "promote_types":  # it is the cast to that type that is widened
            return op(*args)
        if traits.name == "_to_copy":
            return self._cast(op, traits, args[0], kwargs)
        args, kwargs = list(map(self._widened, args)), kwargs and self._widened(kwargs)
        call = self._in_widest_form if traits.is_ordinary else self._with_care
        result = call(op, traits, args, kwargs)
        if traits.is_foreign and (not isinstance(result, torch.Tensor) or result.numel()):
            self._notes.may_use_pointers = True
        return result

    def _with_care(self, op: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.was_needed = True
        if traits.name in _STORES and args[0].is_floating_point():
            args = [_widened_code(value, args[0].dtype) for value in args]
        if self._how.vets and traits.may_assert:
            vet(op, traits.name, args, kwargs)
        if self._wide and traits.name in WIDE_FORMS:
            with self:
                return WIDE_FORMS[traits.name](*args, **kwargs)
        result = self._in_widest_form(op, traits, args, kwargs)
        if traits.name == "topk" or (traits.name == "sort" and not kwargs.get("stable")):
            self._break_ties(op, args, kwargs, result)
        return result

    def _in_widest_form(
        self, op: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        if traits.kind in PRODUCTS:
            self.products.add(traits.kind)
            if traits.name in ("mm", "bmm") and args[0].is_cpu:
                _check_room(args[0].shape[:-1].numel() * args[1].shape[-1] * args[0].itemsize)
        try:
            return self._computed(op, traits, args, kwargs)
        except RuntimeError as error:
            is_mutable = getattr(getattr(op, "_schema", None), "is_mutable", True)
            if self._wide and not (is_mutable or machine_fault(error)):
                with suppress(RuntimeError):
                    return self._in_float32(op, args, kwargs)
            raise

    def _computed(self, op: Any, traits: Traits, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._steps:
            return self._steps.call(op, traits, args, kwargs)
        is_product = self._how.as_written and traits.kind in PRODUCTS
        if is_product and not (traits.is_in_place or kwargs.get("out") is not None):
            return _product_as_written(op, args, kwargs)
        return op(*args, **kwargs)

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        viewed = args[0]
        if op is not _VIEW_AS_DTYPE:
            return op(self._widened(viewed), *args[1:], **kwargs)
        if self._wide and viewed.is_floating_point() and viewed.itemsize > max(args[1].itemsize, 2):
            raise DeclarationError(
                "the reference reads the bits of a float, with .view(dtype), but it runs in "
                "float64\n  take an exponent with torch.frexp, and index 8-bit floats as they are"
            )
        return op(*args)

    def _cast(self, op: Any, traits: Traits, source: torch.Tensor, kwargs: dict[str, Any]) -> Any:
        """A cast to a type that is narrower than the inputs' is a part of the function."""
        source, asked = self._widened(source), kwargs.get("dtype", source.dtype)
        is_kept = "dtype" in kwargs and asked in self._kept_casts
        result = self._computed(op, traits, [source], kwargs if is_kept else self._widened(kwargs))
        if is_kept:
            self._notes.kept_casts.add(dtype_name(asked))
            result = self._computed(op, traits, [result], {"dtype": self._wide[asked]})
        if self._wide and (is_kept or dtype_name(result.dtype).startswith("float8")):
            self._sources[id(result)], self.was_needed = (result, source.clone()), True
        return result

    def _in_float32(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an op that has no float64 form, as many extensions do not."""

        def single(value: Any) -> Any:
            is_double = isinstance(value, torch.Tensor) and value.dtype in _SINGLE
            return value.to(_SINGLE[value.dtype]) if is_double else value

        result = op(*mapped(single, args), **mapped(single, kwargs))
        self._notes.is_opaque = self.was_needed = True
        return self._widened(result)

    def _break_ties(self, op: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        self._notes.has_free_order = True
        if not self._how.tie_break or not args[0].dim():
            return
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        axis, (values, positions) = given.get("dim", -1), result
        is_descending = given.get("largest", True) if "k" in given else given.get("descending")
        origin = self._steps.origin_of(args[0]) if self._steps else None
        parts = () if given.get("sorted", True) else (given["k"],)
        ranking = Ranking(to_host(args[0]), origin, axis, bool(is_descending), parts)
        order = self._how.tie_break(ranking)
        positions.copy_(from_host(order, positions.device).narrow(axis, 0, positions.shape[axis]))
        values.copy_(args[0].gather(axis, positions))

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.dtype not in self._wide:
                return value
            self.was_needed = True
            # One copy for the whole run, since the reference may write to it.
            if id(value) not in self._copies:
                self._copies[id(value)] = value, value.detach().to(self._wide[value.dtype])
            return self._copies[id(value)][1]
        if isinstance(value, torch.dtype):
            self.was_needed |= value in self._wide
            return self._wide.get(value, value)
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if type(value) is dict:
            return {key: self._widened(item) for key, item in value.items()}
        return value

    def unrounded(self, output: torch.Tensor) -> torch.Tensor:
        """An output's true value: if it was cast last, what it is the rounding of."""
        known = self._sources.get(id(output)) or self._copies.get(id(output))
        return known[1] if known else output
