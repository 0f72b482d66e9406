"""PyTorch's modules: the weights that two have in common, and calling one with others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from opcase.errors import UsageError
from opcase.workflows.agreement.example import Weight

_COPY_THEM = "candidate.load_state_dict(reference.state_dict())"


def module_of(function: Any) -> nn.Module | None:
    """A module, or the one whose `forward` this is. A scripted one's weights are constants."""
    if getattr(function, "__name__", "") in ("forward", "__call__"):
        function = getattr(function, "__self__", None)
    is_scripted = isinstance(function, torch.jit.ScriptModule)
    return function if isinstance(function, nn.Module) and not is_scripted else None


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def shared_weights(reference: nn.Module, candidate: nn.Module) -> list[Weight]:
    """By name, and then by value. Every parameter needs its like, and a buffer may have none."""
    ours, theirs = _state(reference), _state(candidate)
    for name, tensor in (*ours.items(), *theirs.items()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(f"the weight {name} has no values yet; call the module once first")
    pairs = {name: name for name in ours if name in theirs and _equal(ours[name], theirs[name])}
    for name in [name for name in ours if name not in pairs and name not in theirs]:
        free = (n for n in theirs if n not in ours and n not in pairs.values())
        if other := next((n for n in free if _equal(ours[name], theirs[n])), None):
            pairs[name] = other
    for name in ours:
        if name not in pairs and (name in theirs or isinstance(ours[name], nn.Parameter)):
            spare = {n: x for n, x in theirs.items() if n not in pairs.values()}
            raise UsageError(f"the modules' weights do not match: {_mismatch(name, ours, spare)}")
    for name, tensor in theirs.items():
        if name not in pairs.values() and isinstance(tensor, nn.Parameter):
            raise UsageError(f"the modules' weights do not match: only the candidate has {name}")
    return [
        Weight((name, pairs[name]), theirs[pairs[name]], tensor.requires_grad)
        for name, tensor in ours.items()
        if name in pairs
    ]


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """The reference may be kept in a wider type, or on another device."""
    if ours.shape != theirs.shape or ours.is_floating_point() != theirs.is_floating_point():
        return False
    ours, theirs = ours.detach().to(theirs), theirs.detach()
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())


def _mismatch(name: str, ours: Mapping[str, Any], spare: Mapping[str, Any]) -> str:
    shape = list(ours[name].shape)
    if name in spare and list(spare[name].shape) != shape:
        return (
            f"{name} has shape {shape} in the reference, and {list(spare[name].shape)} in the other"
        )
    if name in spare:
        return f"{name} has other values in the candidate; copy them with {_COPY_THEM}"
    others = f" (it has {', '.join(spare)})" if spare else ""
    return (
        f"the candidate has nothing with the values of the reference's {name}{others}\n"
        "  copy them over, or wrap the candidate in a function to treat all weights as constants"
    )


def with_weights(module: nn.Module, names: Mapping[str, str]) -> Callable[..., Any]:
    """`names` has the module's own name for each weight that is an input."""

    def call(weights: Mapping[str, Any], arguments: tuple[Any, ...], **keywords: Any) -> Any:
        given = {names[name]: tensor for name, tensor in weights.items()}
        # Copies, which a reference's run widens and to which a call may write.
        rest = {n: x.detach().clone() for n, x in _state(module).items() if n not in given}
        with left_as_it_was(module):
            return torch.func.functional_call(module, rest | given, arguments, keywords)

    return call


@contextmanager
def left_as_it_was(module: nn.Module, *, with_values: bool = False) -> Iterator[None]:
    """Undoes what a call keeps in attributes or new buffers, and perhaps what it writes."""
    tables = [table for each in module.modules() for table in (vars(each), each._buffers)]
    saved = [dict(table) for table in tables]
    values = [(buffer, buffer.detach().clone()) for buffer in module.buffers() if with_values]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
        for buffer, before_call in values:
            if not _equal(before_call, buffer):
                buffer.data.copy_(before_call)
