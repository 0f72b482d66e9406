"""The example call: its tensors by name, and how to give others in their place to a callable."""

import inspect
import keyword
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from opcase.errors import UsageError
from opcase.ops.adapters import adapter_for, adapter_of, framework_of
from opcase.ops.adapters.describing import spec_of
from opcase.ops.dtypes import INTEGERS, PACKED, Array
from opcase.ops.params import RESERVED
from opcase.ops.spec import TensorSpec
from opcase.ops.trees import leaves, mapped
from opcase.options import HOST
from opcase.records import as_name

# Is given the weights by their inputs' names, and then the arguments.
Weighted = Callable[[Mapping[str, Any], tuple[Any, ...]], Any]


class Weight(NamedTuple):
    """A tensor that two modules have in common."""

    # Its name in the reference, and in the candidate.
    names: tuple[str, str]
    tensor: Any
    is_trained: bool


class Slot:
    """Stands for a tensor among the arguments."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


class Names:
    """Hands out identifiers that are all different."""

    def __init__(self) -> None:
        self._taken = set(RESERVED)

    def fresh(self, *choices: str) -> str:
        names = [as_name(choice).strip("_") for choice in choices]
        names = [n if n.isidentifier() and not keyword.iskeyword(n) else f"x{n}" for n in names]
        name = next((name for name in names if name not in self._taken), names[0])
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


class Example:
    """Copies of the caller's tensors, which are never given to anything."""

    def __init__(
        self, arguments: tuple[Any, ...], labels: list[str], weights: Iterable[Weight]
    ) -> None:
        """`labels` has a name for each argument."""
        self.names, self.labels = Names(), labels
        # The caller's own, by name. One that is given twice is one input.
        self.tensors: dict[str, Any] = {}
        weights = list(weights)
        given = leaves(arguments)
        self.framework = _framework([*given.values(), *(weight.tensor for weight in weights)])
        slots: dict[int, Slot] = {}
        for (position, *keys), value in given.items():
            if id(value) not in slots and self._is_tensor(value):
                name = self.names.fresh("_".join(map(str, [labels[position], *keys])))
                slots[id(value)], self.tensors[name] = Slot(name), value
        self.arguments = mapped(lambda value: slots.get(id(value), value), arguments)
        # A tensor inside an object that cannot be rebuilt, such as a dataclass, is a constant.
        placed = {slot.name for slot in leaves(self.arguments).values() if isinstance(slot, Slot)}
        self.tensors = {name: x for name, x in self.tensors.items() if name in placed}
        self.weights = {self.names.fresh(weight.names[0]): weight for weight in weights}
        self.tensors |= {name: weight.tensor for name, weight in self.weights.items()}
        self.adapter = adapter_for(self.framework)
        self.specs = {name: _spec(name, tensor) for name, tensor in self.tensors.items()}
        self.values: dict[str, Array] = {
            name: self.adapter.to_host(tensor) for name, tensor in self.tensors.items()
        }
        self.device = self._device()

    def _is_tensor(self, value: Any) -> bool:
        """JAX takes NumPy's arrays as its own. A NumPy scalar is more often a setting."""
        framework = framework_of(value)
        if framework == "numpy":
            return self.framework != "torch" and hasattr(value, "__len__")
        return framework is not None

    def _device(self) -> str:
        devices = {self.adapter.device_of(tensor) for tensor in self.tensors.values()} - {HOST}
        if len(devices) > 1:
            raise UsageError(f"the inputs are on several devices: {', '.join(sorted(devices))}")
        return devices.pop() if devices else HOST

    def call(self, function: Weighted, tensors: Mapping[str, Any]) -> Any:
        def filled(value: Any) -> Any:
            return tensors[value.name] if isinstance(value, Slot) else value

        weights = {name: tensors[name] for name in self.weights}
        return function(weights, mapped(filled, self.arguments))

    def at(self, position: int) -> list[str]:
        """The tensors of one argument."""
        return [x.name for x in leaves(self.arguments[position]).values() if isinstance(x, Slot)]

    def named(self, wanted: str | int, other_labels: list[str]) -> list[str]:
        """The tensors that a position stands for, or a name in either callable."""
        for labels in (self.labels, other_labels, range(len(self.labels))):
            if wanted in labels:
                return self.at(list(labels).index(wanted))
        weights = [name for name, weight in self.weights.items() if wanted in weight.names]
        return weights or [name for name in self.tensors if name == wanted]

    def differentiable(self) -> list[str]:
        """The arguments that require a gradient, or else all floats; and the trained weights."""
        floats = [name for name, spec in self.specs.items() if spec.dtype not in INTEGERS]
        arguments = [name for name in floats if name not in self.weights]
        marked = [n for n in arguments if self.adapter.requires_gradient(self.tensors[n])]
        trained = [n for n in floats if n in self.weights and self.weights[n].is_trained]
        return [*(marked or arguments), *trained]

    def in_words(self) -> str:
        shown = [(n, spec) for n, spec in self.specs.items() if n not in self.weights]
        return ", ".join(f"{name} {spec.dtype}{list(spec.shape)}" for name, spec in shown)


def _framework(values: Collection[Any]) -> str:
    found = {framework for value in values if (framework := framework_of(value))}
    if not found:
        raise UsageError("no input is a tensor of NumPy, PyTorch or JAX; give them after the two")
    if len(found - {"numpy"}) > 1:
        raise UsageError("the inputs mix PyTorch's tensors with JAX's")
    return min(found, key=lambda framework: framework == "numpy")


def _spec(name: str, tensor: Any) -> TensorSpec:
    try:
        dtype = adapter_of(tensor).dtype_of(tensor)
        if adapter_of(tensor).device_of(tensor) == "meta":
            raise TypeError("a meta tensor, which has no values")
        if dtype == "float4_e2m1fn_x2" or (dtype in PACKED and framework_of(tensor) != "jax"):
            raise TypeError(f"{dtype} is packed; give its bytes as uint8, or declare an op")
        return spec_of(tensor)
    except TypeError as error:
        raise UsageError(f"the input {name} cannot be tested: {error}") from None


def labels_of(function: Any, count: int) -> list[str]:
    """What a callable calls its first arguments; "" where it does not say."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):  # a builtin
        return [""] * count
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (named + [""] * count)[:count]
