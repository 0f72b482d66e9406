"""A call's arguments: those that both callables get, and those that the candidate only writes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opcase.arrays.adapters import framework_of
from opcase.arrays.spec import TensorSpec
from opcase.errors import UsageError, suggestion
from opcase.ops.describing import spec_of

# A position in a call, or a keyword.
Key = int | str


class Written(NamedTuple):
    """An argument that the candidate only writes."""

    key: Key
    label: str
    # None if the caller gave no tensor, so that it is like the reference's result.
    spec: TensorSpec | None
    # Which of the reference's results it holds, if any; and whether that has been worked out.
    result: int | None = None
    is_placed: bool = False


@dataclass(frozen=True)
class Arguments:
    """`values` are those that both callables get. The last of them go by `keywords`."""

    values: tuple[Any, ...]
    keywords: tuple[str, ...] = ()
    written: tuple[Written, ...] = ()

    def call(
        self,
        function: Callable[..., Any],
        values: Sequence[Any],
        buffers: Mapping[Key, Any],
        more: Mapping[str, Any],
    ) -> Any:
        """With other values in the place of its own, and with `buffers` for what is written."""
        count = len(values) - len(self.keywords)
        by_position = list(values[:count])
        for position in sorted(key for key in buffers if isinstance(key, int)):
            by_position.insert(position, buffers[position])
        named = {key: buffer for key, buffer in buffers.items() if isinstance(key, str)}
        named |= zip(self.keywords, values[count:], strict=True)
        return function(*by_position, **named, **more)

    def labels(self, function: Any, *, is_candidate: bool) -> list[str]:
        """What a callable calls each of the values; "" where it does not say."""
        skipped = [each.key for each in self.written if isinstance(each.key, int) and is_candidate]
        count = len(self.values) - len(self.keywords) + len(skipped)
        names = (name for at, name in enumerate(_labels(function, count)) if at not in skipped)
        return [*names, *self.keywords]


def read_arguments(
    candidate: Any, reference: Any, inputs: tuple[Any, ...], kwargs: Any, outputs: Any
) -> tuple[Arguments, list[str]]:
    """Also gives those of `outputs` that the reference needs too, and which are thus in place."""
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise UsageError(f"kwargs takes a dict of keywords, not {type(kwargs).__name__}")
    if isinstance(outputs, str) or not isinstance(outputs, Sequence):
        raise UsageError(f"outputs takes a list of the candidate's arguments, not {outputs!r}")
    given: dict[Key, Any] = {**dict(enumerate(inputs)), **kwargs}
    labels = _labels(candidate, len(inputs)) if outputs else []
    written, in_place = [], []
    for key in dict.fromkeys(_key_of(wanted, candidate, labels, given) for wanted in outputs):
        label = key if isinstance(key, str) else labels[key] or f"argument {key}"
        if key in given and _is_required(label, reference):
            in_place.append(label)
        else:
            written.append(Written(key, label, _spec(label, given.pop(key, None))))
    keywords = tuple(key for key in given if isinstance(key, str))
    return Arguments(tuple(given.values()), keywords, tuple(written)), in_place


def _key_of(wanted: Any, candidate: Any, labels: list[str], given: Mapping[Key, Any]) -> Key:
    if isinstance(wanted, int | str) and wanted in given:
        return wanted
    if wanted and wanted in labels:
        return labels.index(wanted)
    parameters = parameters_of(candidate)
    is_open = not parameters or any(each.kind is each.VAR_KEYWORD for each in parameters)
    known = [each.name for each in parameters]
    if isinstance(wanted, str) and (wanted in known or is_open):
        return wanted
    raise UsageError(
        f"outputs names {wanted}, which is no argument of the candidate"
        f"{suggestion(str(wanted), known)}"
    )


def _spec(label: str, value: Any) -> TensorSpec | None:
    if value is None:
        return None
    if framework_of(value) not in ("numpy", "torch"):
        raise UsageError(f"outputs names {label}, which is no tensor that can be written")
    try:
        return spec_of(value)
    except TypeError as error:
        raise UsageError(f"the output {label} cannot be tested: {error}") from None


def _is_required(name: str, function: Any) -> bool:
    return any(each.name == name and each.default is each.empty for each in parameters_of(function))


def _labels(function: Any, count: int) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    named = [each.name for each in parameters_of(function) if each.kind in kinds]
    return (named + [""] * count)[:count]


def parameters_of(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):  # a builtin
        return []
