"""One axis of a sweep: its values, their names, and what each does to a draft."""

import re
from collections.abc import Sequence
from typing import Any

from opcase import schema
from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.spec import LAYOUT_FROM_SCHEMA, STRIDE_STYLES
from opcase.case.draft import UNSTATED, Draft, converted, dtype_name
from opcase.case.random_data import distribution_of
from opcase.errors import CaseError, counted, suggestion
from opcase.ops.op import Op
from opcase.records import as_name
from opcase.schema import Message

_VALUE_FIELDS = (
    *("ints", "floats", "bools", "strings", "range"),
    *("dtypes", "layouts", "lists", "data"),
)
# The fields that can hold the values of each fact.
_FIELDS_FOR = {
    "dtype": ("dtypes",),
    "layout": ("layouts",),
    "shape": ("lists",),
    "strides": ("strings", "lists"),
    "data": ("data",),
    "present": ("bools",),
    "seed": ("ints", "range"),
}
_ELEMENT = re.compile(r"(\w+)\[(\d{1,2})\]")


def label_of(value: Any) -> str:
    """A value as it appears in a test's name: -0.5 is "m0p5", and (2, 3) is "2x3"."""
    if isinstance(value, tuple):
        return "x".join(map(label_of, value)) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        text = str(value) if isinstance(value, int) else f"{value:.12g}"
        return text.replace("-", "m").replace("+", "").replace(".", "p")
    return as_name(str(value))


class Axis:
    """One `sweep` entry. It varies a value of the op, a fact about tensors, or the seed."""

    def __init__(self, op: Op, entry: Message, index: int) -> None:
        self.op, self.name, self.at = op, entry.name, ("sweep", index)
        # For "stride[0]": "stride", and 0.
        element = _ELEMENT.fullmatch(entry.name)
        self.target: str = element[1] if element else entry.name
        self.index = int(element[2]) if element else None
        # For "x.dtype": "x", and "dtype". A fact without a tensor is about all that can take it.
        self.tensor, self.fact = self._tensor_and_fact()
        self._subject = self.tensor or as_name(self.name).rstrip("_")
        self._labels = tuple(map(as_name, entry.labels))
        try:
            self.values = self._read(entry)
        except ValueError as error:
            raise CaseError(str(error), self.at) from None
        if self._labels and len(self._labels) != len(self.values):
            labels, values = counted(len(self._labels), "label"), counted(len(self.values), "value")
            raise CaseError(f"the sweep over {self.name} has {labels} for {values}", self.at)

    def _tensor_and_fact(self) -> tuple[str, str]:
        op = self.op
        values = {*op.symbols, *op.dtypes, *op.params}
        if self.target in values:
            return "", ""
        facts = {f"{t}.{fact}" for t in op.tensors for fact in _FIELDS_FOR if fact != "seed"}
        facts |= {"data", "strides", "seed"}
        if self.target not in facts:
            hint = suggestion(self.target, sorted(values | facts))
            raise CaseError(f"{op.name} has no symbol {self.target} to sweep{hint}", self.at)
        tensor, _, fact = self.target.rpartition(".")
        return tensor, fact

    def _read(self, entry: Message) -> Sequence[Any]:
        field = self._value_field(entry)
        if field == "range":  # which may be too long to list
            numbers = range(entry.range.start, entry.range.stop, entry.range.step)
            if not numbers:
                raise ValueError(f"the range of {self.name} is empty, so the sweep has no points")
            self._converted(numbers[0])
            return numbers
        return [self._converted(self._plain(field, value)) for value in getattr(entry, field)]

    def _value_field(self, entry: Message) -> str:
        used: list[str] = [f.name for f, _ in entry.ListFields() if f.name in _VALUE_FIELDS]
        allowed = ("dtypes",) if self.target in self.op.dtypes else _FIELDS_FOR.get(self.fact)
        if len(used) != 1 or used[0] not in (allowed or _VALUE_FIELDS):
            fields = " or ".join(allowed) if allowed else "exactly one field"
            raise ValueError(f"the sweep over {self.name} needs values, in {fields}")
        return used[0]

    def _plain(self, field: str, value: Any) -> Any:
        """Lists as tuples, and enums by the runner's names. None is an absent tensor."""
        if field == "lists":
            return tuple(value.ints)
        if field == "layouts":
            return LAYOUT_FROM_SCHEMA[schema.enum("TensorLayout").values_by_number[value].name]
        if field != "dtypes":
            return value
        name = schema.enum("DataType").values_by_number[value].name
        if self.target in self.op.params:
            return name
        if self.tensor and name == "DTYPE_UNSET":
            return None
        return dtype_name(name, self.at)

    def _converted(self, value: Any) -> Any:
        op = self.op
        if self.index is not None:
            if self.target in op.params and op.params[self.target].is_list:
                return op.params[self.target].convert_item(value)
            if self.target not in op.stars or type(value) is not int:
                raise ValueError(f"{self.name} is not an entry of a list of that type")
        elif self.fact == "strides" and isinstance(value, str) and value not in STRIDE_STYLES:
            raise ValueError(f"unknown strides {value}{suggestion(value, STRIDE_STYLES)}")
        elif self.target in (*op.params, *op.symbols):
            return converted(op, self.target, value)
        return value

    def label(self, position: int) -> str:
        if self._labels:
            return self._labels[position]
        value = self.values[position]
        if self.fact == "data":
            return _data_label(value)
        return "absent" if value is None else label_of(value)

    def part_of_name(self, position: int) -> str:
        """A word stands alone, as "float16" does. A number or a bool says what it is of."""
        label, value = self.label(position), self.values[position]
        if self._labels or not isinstance(value, int | float | tuple):
            return f"{self.tensor}_{label}" if self.tensor else label
        subject = self._subject
        if isinstance(value, bool):
            return subject if value else f"no_{subject}"
        if self.tensor and self.fact == "strides":
            subject += "_strides"
        is_short = len(subject) <= 2 and not subject[-1].isdigit()
        return f"{subject}{label}" if is_short else f"{subject}_{label}"

    def apply(self, draft: Draft, position: int) -> None:
        value = self.values[position]
        if self.index is not None:
            entries = list(draft.values.get(self.target, ()))
            entries += [value] * (self.index + 1 - len(entries))  # if the list is too short
            entries[self.index] = value
            draft.values[self.target] = tuple(entries)
        elif self.fact == "seed":
            draft.seed = value
        elif not self.fact:
            is_range = isinstance(self.values, range)
            draft.values[self.target] = self._converted(value) if is_range else value
        else:
            for name in [self.tensor] if self.tensor else self._takers(draft):
                self._change(draft, name, value)

    def _takers(self, draft: Draft) -> list[str]:
        """For strides, every tensor; for data, the float inputs that nothing else fills."""
        op = self.op
        if self.fact == "strides":
            return list(op.tensors)
        return [
            name
            for name, declared in op.inputs.items()
            if not INTEGERS.issuperset(op.dtypes.get(declared.dtype, [declared.dtype]))
            and not draft.tensors.get(name, UNSTATED).source
            and not op.derives(name)
        ]

    def _change(self, draft: Draft, name: str, value: Any) -> None:
        if self.fact == "data":
            entry = schema.message_class("Tensor")(random_data=value)
            draft.change(name, entry=entry, source="random_data")
        elif value is None:
            draft.change(name, present=False)
        else:
            draft.change(name, **{self.fact: value})
        # An optional tensor is present once an axis names it.
        if self.tensor and self.op.tensors[name].optional and draft.tensors[name].present is None:
            draft.change(name, present=True)


def _data_label(data: Message) -> str:
    is_gaussian, settings = distribution_of(data)
    words = ["gaussian" if is_gaussian else "uniform"]
    words += [label_of(float(f"{number:.6g}")) for number in settings]
    words += [f"with_{label_of(sprinkle.value)}" for sprinkle in data.sprinkle]
    if data.HasField("seed"):
        words.append(f"seed{label_of(data.seed)}")
    return "_".join(words)
