"""What a PyTorch callable holds beside its arguments, and calling it with other tensors there.

It may be a module, or reach one or a tensor through a partial, a method, a closure or a global.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from opcase.arrays.dtypes import NAMES
from opcase.errors import UsageError
from opcase.installed import is_installed

# Every module has these for its hooks, and `training`.
_MODULES_OWN = frozenset(vars(nn.Module()))
# A longer list is data, and no list of layers or weights.
_MOST_ITEMS = 4096


class Slot(NamedTuple):
    """A place that has a value, such as an attribute. Reading one that has gone raises."""

    read: Callable[[], Any]
    write: Callable[[Any], object]

    def item(self, key: Any) -> "Slot":
        def write(value: Any) -> None:
            if isinstance(old := self.read(), tuple):
                self.write(getattr(old, "_make", tuple)([*old[:key], value, *old[key + 1 :]]))
            else:
                old[key] = value

        return Slot(lambda: self.read()[key], write)

    def value(self) -> Any:
        try:
            return self.read()
        except (LookupError, TypeError, ValueError):
            return None


def _table(table: Any) -> Slot:
    return Slot(lambda: table, lambda value: None)


class Held(NamedTuple):
    """A tensor, with every place that has it. In a module, it may be a number too."""

    value: Any
    slots: list[Slot]
    is_in_module: bool
    # Whether it is a part of a module's state_dict, or stands outside any module. Others may
    # well be caches.
    is_lasting: bool

    @property
    def is_trained(self) -> bool:
        return isinstance(self.value, nn.Parameter) and self.value.numel() > 1


class Holdings:
    """Tensors go by their names in their modules, or else by those of their variables."""

    def __init__(self, function: Any, arguments: Collection[Any] = ()) -> None:
        """`arguments` may have modules and functions too, and tensors that are not to be taken."""
        self.held: dict[str, Held] = {}
        self._names = {id(each): "" for each in arguments if isinstance(each, torch.Tensor)}
        self._seen: dict[int, Any] = {}
        # The lists, dicts and sets that belong to modules.
        self._containers: list[Any] = []
        # The modules' tensors that can have no other in their place.
        self._fixed: list[torch.Tensor] = []
        for each in (function, *filter(callable, arguments)):
            self._visit(_table(each), "")

    def _visit(self, slot: Slot, name: str, *, is_listed: bool = False) -> None:
        """Outside a module. In a list or a dict there, a plain tensor is the function's own."""
        value = slot.value()
        if isinstance(value, torch.Tensor):
            if value.requires_grad or not is_listed:
                self._take(slot, name, is_in_module=False, is_lasting=True)
        elif isinstance(value, nn.Module):
            self._visit_module(value, "")
        elif self._is_new(value):
            for key, inner in _insides(slot, value).items():
                self._visit(inner, key or name, is_listed=isinstance(value, tuple | list | dict))

    def _visit_module(self, module: nn.Module, prefix: str) -> None:
        if not self._is_new(module):
            return
        if isinstance(module, torch.jit.ScriptModule):
            self._fixed += module.buffers()
            return
        self._containers += [vars(module), module._parameters, module._buffers, module._modules]
        for table in (module._parameters, module._buffers):
            for key in table:
                is_lasting = key not in module._non_persistent_buffers_set
                self._visit_part(_table(table).item(key), prefix + key, is_lasting)
        for key, child in module._modules.items():
            if child is not None:  # torch.compile wraps a module under this key
                self._visit_module(child, prefix if key == "_orig_mod" else f"{prefix}{key}.")
        for key in [key for key in vars(module) if key not in _MODULES_OWN]:
            self._visit_part(_table(vars(module)).item(key), prefix + key, is_lasting=False)

    def _visit_part(self, slot: Slot, name: str, is_lasting: bool) -> None:
        value = slot.value()
        if isinstance(value, torch.Tensor) or type(value) in (int, float):
            self._take(slot, name, is_in_module=True, is_lasting=is_lasting)
        elif callable(value):
            self._visit(slot, name)
        elif self._is_new(value):
            if isinstance(value, list | dict | set):
                self._containers.append(value)
            elif _is_users_object(value):
                self._containers.append(vars(value))
            for key, inner in _insides(slot, value).items():
                if type(inner.value()) not in (int, float) or not isinstance(value, tuple):
                    self._visit_part(inner, f"{name}.{key}", is_lasting)

    def _is_new(self, value: Any) -> bool:
        is_new, self._seen[id(value)] = id(value) not in self._seen, value
        return is_new

    def _take(self, slot: Slot, name: str, *, is_in_module: bool, is_lasting: bool) -> None:
        value = slot.value()
        if isinstance(value, torch.Tensor):
            if nn.parameter.is_lazy(value):
                raise UsageError(f"the weight {name} has no values yet; call the module once first")
            if id(value) in self._names:
                if earlier := self._names[id(value)]:
                    self.held[earlier].slots.append(slot)
                return
            if not _is_plain(value):
                return
        while name in self.held:
            name += "_"
        if isinstance(value, torch.Tensor):
            self._names[id(value)], is_lasting = name, is_lasting or value.requires_grad
        self.held[name] = Held(value, [slot], is_in_module, is_lasting)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {n: h.value for n, h in self.held.items() if isinstance(h.value, torch.Tensor)}

    @property
    def has_modules(self) -> bool:
        return bool(self._containers or self._fixed)

    def values(self) -> dict[str, Any]:
        """What stands in each place now."""
        return {name: held.slots[0].value() for name, held in self.held.items()}

    @contextmanager
    def holding(self, others: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """With these tensors in the place of its own, which are never written to."""
        try:
            for name, tensor in others.items():
                vars(tensor).update(vars(self.held[name].value))  # such as a loader's marks
                self._put(name, tensor)
            yield
        finally:
            for name in others:
                self._put(name, self.held[name].value)

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        for slot in self.held[name].slots:
            with suppress(LookupError, TypeError):  # a call has removed its place
                slot.write(tensor)

    def snapshot(self, replaced: Collection[str] = ()) -> "Snapshot":
        """Of its modules as they are now. The `replaced` tensors' values are in no danger."""
        own = (
            x for n, x in self.tensors.items() if n not in replaced and self.held[n].is_in_module
        )
        return Snapshot(self._containers, [*own, *self._fixed])


class Snapshot:
    """The contents of some containers and tensors, to be put back later."""

    def __init__(self, containers: Collection[Any], tensors: Collection[torch.Tensor]) -> None:
        self._contents = [(container, container.copy()) for container in containers]
        self._values = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def again(self) -> "Snapshot":
        """Of the same things, as they are now."""
        return Snapshot([each for each, _ in self._contents], [each for each, _ in self._values])

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        changed = [pair for pair in self._contents if any(pair) and _ids(pair[0]) != _ids(pair[1])]
        for container, contents in changed:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        written = [(now, then) for now, then in self._values if not have_same_values(now, then)]
        for tensor, values in written:
            tensor.data.resize_(values.shape).copy_(values)
        return bool(changed or written)


def _ids(container: Any) -> list[int]:
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return list(map(id, items))


def have_same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The first may be kept in a wider type, or on another device."""
    if first.shape != second.shape or first.is_floating_point() != second.is_floating_point():
        return False
    first, second = first.detach().to(second), second.detach()
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether an ordinary tensor can stand in for it."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    has_own_class = type(tensor) not in (torch.Tensor, nn.Parameter)
    return is_dense and not has_own_class and str(tensor.dtype).removeprefix("torch.") in NAMES


def _is_users_object(value: Any) -> bool:
    if isinstance(value, type) or inspect.ismodule(value) or not hasattr(value, "__dict__"):
        return False
    if type(value).__name__ == "SimpleNamespace":
        return True
    file = getattr(inspect.getmodule(type(value)), "__file__", None)
    return type(value).__module__ != "builtins" and not (file and is_installed(file))


def _insides(slot: Slot, value: Any) -> dict[str, Slot]:
    """The places that a value leads to, by name."""
    if isinstance(value, tuple | list | dict):
        keys = value if isinstance(value, dict) else range(len(value))
        return {str(key): slot.item(key) for key in keys} if len(value) <= _MOST_ITEMS else {}
    if isinstance(value, partial):
        arguments = Slot(lambda: value.args, partial(_set_arguments, value))
        found = {f"argument{at}": arguments.item(at) for at in range(len(value.args))}
        found |= {key: _table(value.keywords).item(key) for key in value.keywords}
        return {"": _table(value.func), **found}
    if inspect.ismethod(value):
        return {"self": _table(value.__self__), "": _table(value.__func__)}
    if isinstance(value, FunctionType):
        return _variables(value)
    if _is_users_object(value):
        return {key: _table(vars(value)).item(key) for key in vars(value)}
    return {}


def _set_arguments(function: Any, arguments: tuple[Any, ...]) -> None:
    function.__setstate__((function.func, arguments, function.keywords, vars(function)))


def _variables(function: FunctionType) -> dict[str, Slot]:
    code = function.__code__
    found = {
        name: Slot(partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    }
    if not is_installed(code.co_filename):
        defaults = Slot(lambda: function.__defaults__, partial(setattr, function, "__defaults__"))
        named = code.co_varnames[: code.co_argcount][::-1][: len(function.__defaults__ or ())]
        found |= {name: defaults.item(at) for at, name in enumerate(reversed(named))}
        used = sorted(function.__globals__.keys() & set(_names_in(code)))
        found |= {name: _table(function.__globals__).item(name) for name in used}
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
