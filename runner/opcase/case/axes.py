"""One axis of a sweep: its values, their names, and what each does to a draft."""

import re
from collections.abc import Sequence
from typing import Any

from opcase import schema
from opcase.case.draft import UNSTATED, Draft, converted, dtype_name
from opcase.case.random_data import distribution_of
from opcase.errors import CaseError, counted, suggestion
from opcase.ops.dtypes import INTEGERS
from opcase.ops.op import Op
from opcase.ops.spec import LAYOUT_FROM_SCHEMA, STRIDE_STYLES
from opcase.records import as_name
from opcase.schema import Message

_VALUE_FIELDS = (
    "ints",
    "floats",
    "bools",
    "strings",
    "dtypes",
    "layouts",
    "lists",
    "data",
    "range",
)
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
    if isinstance(value, tuple):
        return "x".join(map(label_of, value)) or "none"
    if isinstance(value, int | float) and not isinstance(value, bool):
        text = str(value) if isinstance(value, int) else f"{value:.12g}"
        return text.replace("-", "m").replace("+", "").replace(".", "p")
    return as_name(str(value).lower() if isinstance(value, bool) else str(value))


class Axis:
    def __init__(self, op: Op, entry: Message, index: int) -> None:
        self.op, self.name, self.at = op, entry.name, ("sweep", index)
        element = _ELEMENT.fullmatch(entry.name)
        self.target: str = element[1] if element else entry.name
        self.index = int(element[2]) if element else None
        tensor_facts = {f"{t}.{fact}" for t in op.tensors for fact in _FIELDS_FOR if fact != "seed"}
        own = {*op.symbols, *op.dtypes, *op.params}
        known = {*own, *tensor_facts, "data", "strides", "seed"}
        if self.target not in known:
            hint = suggestion(self.target, sorted(known))
            raise CaseError(f"{op.name} has no symbol {self.target} to sweep{hint}", self.at)
        tensor, _, fact = ("" if self.target in own else self.target).rpartition(".")
        self.tensor, self.fact = tensor, fact
        self._labels = tuple(map(as_name, entry.labels))
        try:
            self.values = self._read(entry)
        except ValueError as error:
            raise CaseError(str(error), self.at) from None
        if self._labels and len(self._labels) != len(self.values):
            labels, values = counted(len(self._labels), "label"), counted(len(self.values), "value")
            raise CaseError(f"the sweep over {self.name} has {labels} for {values}", self.at)

    def _read(self, entry: Message) -> Sequence[Any]:
        used = [field.name for field, _ in entry.ListFields() if field.name in _VALUE_FIELDS]
        allowed = ("dtypes",) if self.target in self.op.dtypes else _FIELDS_FOR.get(self.fact)
        if len(used) != 1 or used[0] not in (allowed or _VALUE_FIELDS):
            fields = " or ".join(allowed) if allowed else "exactly one field"
            raise ValueError(f"the sweep over {self.name} needs values, in {fields}")
        values: Sequence[Any] = list(getattr(entry, used[0])) if used != ["range"] else ()
        if used == ["range"]:
            values = range(entry.range.start, entry.range.stop, entry.range.step)
            if not values:
                raise ValueError(f"the range of {self.name} is empty, so the sweep has no points")
            self._converted(values[0])
            return values
        if used == ["lists"]:
            values = [tuple(item.ints) for item in values]
        elif used == ["layouts"]:
            names = schema.enum("TensorLayout").values_by_number
            values = [LAYOUT_FROM_SCHEMA[names[number].name] for number in values]
        elif used == ["dtypes"]:
            values = [schema.enum("DataType").values_by_number[number].name for number in values]
            if self.target not in self.op.params:
                absent = "DTYPE_UNSET" if self.tensor else ""
                values = [None if v == absent else dtype_name(v, self.at) for v in values]
        return [self._converted(value) for value in values]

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
        if self.fact != "data":
            return "absent" if value is None else label_of(value)
        gaussian, settings = distribution_of(value)
        extras = [f"with_{label_of(sprinkle.value)}" for sprinkle in value.sprinkle]
        extras += [f"seed{label_of(value.seed)}"] if value.HasField("seed") else []
        numbers = [label_of(float(f"{number:.6g}")) for number in settings]
        return "_".join(["gaussian" if gaussian else "uniform", *numbers, *extras])

    def part_of_name(self, position: int) -> str:
        label, value = self.label(position), self.values[position]
        subject = self.tensor or as_name(self.name).rstrip("_")
        if isinstance(value, bool) and not self._labels:
            return subject if value else f"no_{subject}"
        if isinstance(value, int | float | tuple) and not self._labels:
            subject += "_strides" if self.tensor and self.fact == "strides" else ""
            return subject + ("_" if subject[-1].isdigit() or len(subject) > 2 else "") + label
        return f"{self.tensor}_{label}" if self.tensor else label

    def apply(self, draft: Draft, position: int) -> None:
        value = self.values[position]
        if self.index is not None:
            entries = list(draft.values.get(self.target, ()))
            entries += [value] * (self.index + 1 - len(entries))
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
        mentioned = self.tensor and self.op.tensors[name].optional
        if mentioned and draft.tensors[name].present is None:
            draft.change(name, present=True)
