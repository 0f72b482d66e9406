"""What a case states, by the names in its op's signature. `plan` fills in the rest."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opcase import schema
from opcase.case.outline import Path
from opcase.case.source import data_field, unknown_numbers
from opcase.errors import CaseError, counted, suggestion
from opcase.ops import dtypes
from opcase.ops.expression import ExpressionError
from opcase.ops.message import field_value
from opcase.ops.op import Op
from opcase.ops.signature import TensorType
from opcase.ops.spec import LAYOUT_FROM_SCHEMA, Shape
from opcase.schema import Message

MOST_AXES = 32
# NumPy cannot describe more, even where it would take no memory.
MOST_SPAN = 1 << 56


class TensorDraft(NamedTuple):
    """None stands for "not stated"."""

    shape: Shape | None = None
    # Numbers, or the name of a style.
    strides: Shape | str | None = None
    dtype: str | None = None
    layout: str | None = None
    present: bool | None = None
    # The tensor's entry in the file, and the field there that has its data.
    entry: Message = None
    source: str = ""
    at: Path = ()


UNSTATED = TensorDraft()


@dataclass
class Draft:
    op: Op
    node: Message
    # Every input, and the outputs that have names of their own.
    tensors: dict[str, TensorDraft] = field(default_factory=dict)
    # The outputs as listed, for their stored values and thresholds.
    outputs: dict[str, TensorDraft] = field(default_factory=dict)
    # Size symbols, dtype variables and parameters.
    values: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def copy(self) -> "Draft":
        return Draft(self.op, self.node, {**self.tensors}, self.outputs, {**self.values}, self.seed)

    def change(self, name: str, **facts: Any) -> None:
        self.tensors[name] = self.tensors.get(name, UNSTATED)._replace(**facts)


def draft_of(op: Op, node: Message) -> Draft:
    for name, misread in unknown_numbers(node):
        if misread:
            raise CaseError(f"{name} is not a value that the schema knows")
    if node.HasField("expect_error") and not node.expect_error.HasField("status"):
        raise CaseError(
            "expect_error needs a status: BAD_PARAM or NOT_SUPPORTED", ("expect_error",)
        )
    draft = Draft(op, node, values=_stated_values(op, node), seed=node.seed)
    scope = {name: param.default for name, param in op.params.items()} | draft.values
    draft.tensors = _assigned(op.inputs, node, "input", scope, ())
    scope |= {f"{name}.present": draft.tensors.get(name, UNSTATED).present for name in op.inputs}
    draft.outputs = _assigned(op.outputs, node, "output", scope, tuple(op.always_in_place))
    for name, output in draft.outputs.items():
        if name not in op.inputs:
            draft.tensors[name] = output
    return draft


def _stated_values(op: Op, node: Message) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for each, block in node.ListFields():
        if each.name == op.message:
            stated = block.ListFields()
            values |= {f.name: field_value(f, v) for f, v in stated if f.name in op.params}
    for kind, known in (("param", op.params), ("size", op.symbols)):
        for index, entry in enumerate(getattr(node, kind)):
            if entry.name not in known:
                hint = suggestion(entry.name, known)
                raise CaseError(f"{op.name} has no {kind} {entry.name}{hint}", (kind, index))
            try:
                listed = (*entry.ints, *entry.floats, *entry.bools, *entry.strings)
                values[entry.name] = converted(op, entry.name, listed)
            except ValueError as error:
                raise CaseError(str(error), (kind, index)) from None
    return values


def converted(op: Op, name: str, value: Any) -> Any:
    """A value for a parameter or size symbol, in its type. Raises ValueError for another type."""
    if name in op.params:
        return op.params[name].convert(value)
    items = value if isinstance(value, tuple) else (value,)
    if not all(type(item) is int for item in items):
        raise ValueError(f"the size {name} takes integers, not {value!r}")
    if name in op.plain_sizes and min(items, default=0) < 0:
        raise ValueError(f"the size {name} cannot be negative, but is {min(items)}")
    if name in op.stars:
        return items
    if len(items) != 1:
        raise ValueError(f"the size {name} takes 1 value, not {len(items)}")
    return items[0]


def _assigned(
    types: Mapping[str, TensorType],
    node: Message,
    side: str,
    scope: Mapping[str, Any],
    unlisted: Sequence[str],
) -> dict[str, TensorDraft]:
    """Entries bind by position, unless their ids are names and they are in order or incomplete."""
    entries = [_read(entry, (side, index)) for index, entry in enumerate(getattr(node, side))]
    while len(entries) > len(types) and entries[-1].present is False:
        entries.pop()
    ids = [draft.entry.id for draft in entries]
    named = len(set(ids)) == len(ids) and all(name in types for name in ids)
    complete = all(d.present is False or None not in (d.shape, d.dtype) for d in entries)
    if not named or (complete and ids != [name for name in types if name in ids]):
        names = _by_position(types, entries, scope, unlisted)
        if names is not None and (complete or len(names) == len(types)):
            typos = [d for d in entries if d.shape is None and d.entry.id not in (*types, "")]
            if not any(typo.present for typo in typos):
                absent = [name for name in types if name not in (*names, *unlisted)]
                return dict.fromkeys(absent, TensorDraft(present=False)) | dict(
                    zip(names, entries, strict=True)
                )
    if named:
        return {
            name: draft._replace(present=None if _follows_condition(types[name]) else True)
            for name, draft in zip(ids, entries, strict=True)
        }
    for draft in entries:
        if not complete and draft.entry.id not in types:
            hint = suggestion(draft.entry.id, types)
            raise CaseError(f"the op has no {side} {draft.entry.id!r}{hint}", draft.at)
    raise CaseError(
        f"the case lists {counted(len(entries), side)}, but the op has {len(types)}: "
        + ", ".join(
            f"[{name}]" if t.optional or t.condition else name for name, t in types.items()
        ),
        (side, 0),
    )


def _follows_condition(declared: TensorType) -> bool:
    return declared.condition is not None and not declared.optional


def _by_position(
    types: Mapping[str, TensorType],
    entries: list[TensorDraft],
    scope: Mapping[str, Any],
    unlisted: Sequence[str],
) -> list[str] | None:
    """The tensors that the entries most plausibly are, when optional ones are left out."""

    def plausibility(names: list[str]) -> tuple[int, int, int]:
        pairs = [(n, d) for n, d in zip(names, entries, strict=True) if d.present]
        presence = {f"{name}.present": name in dict(pairs) for name in types}
        conditions = 0
        for name, declared in types.items():
            try:
                wanted = declared.condition and declared.condition(presence | dict(scope))
            except ExpressionError:
                continue
            conditions += bool(wanted) == (name in names) and declared.condition is not None
        ranks = sum(types[name].split(draft.shape or ()) is not None for name, draft in pairs)
        return conditions, ranks, sum(draft.entry.id == name for name, draft in pairs)

    flexible = [
        n for n, t in reversed(list(types.items())) if t.optional or t.condition or n in unlisted
    ]
    if len(entries) > len(types):
        return None
    choices = itertools.combinations(flexible, len(types) - len(entries))
    candidates = [[name for name in types if name not in left_out] for left_out in choices]
    return max(candidates, key=plausibility, default=None)


def _read(entry: Message, at: Path) -> TensorDraft:
    if "NULL" in str(entry.id):
        return TensorDraft(present=False, entry=entry, at=at)
    shape = strides = dtype = layout = None
    if entry.HasField("shape"):
        shape, strides = tuple(entry.shape.dims), tuple(entry.shape.dim_stride) or None
        if problem := geometry_problem(shape, strides):
            raise CaseError(f"{entry.id} {problem}", (*at, "shape"))
    if entry.HasField("dtype"):
        dtype = dtype_name(schema.enum_name(entry, "dtype"), (*at, "dtype"))
    if entry.HasField("layout"):
        layout = LAYOUT_FROM_SCHEMA[schema.enum_name(entry, "layout")]
    return TensorDraft(shape, strides, dtype, layout, True, entry, data_field(entry), at)


def geometry_problem(shape: Shape, strides: Shape | None) -> str:
    if len(shape) > MOST_AXES:
        return f"has {len(shape)} dims, over the limit of {MOST_AXES}"
    if min(shape, default=0) < 0:
        return f"has the negative dim {min(shape)}"
    if strides is not None and len(strides) != len(shape):
        return f"has {counted(len(shape), 'dim')} but {counted(len(strides), 'stride')}"
    spans = (math.prod(filter(None, shape)) * (0 in shape), *(strides or ()))
    if max(spans) > MOST_SPAN:
        return f"has dims or strides over the limit of {MOST_SPAN}"
    if strides and min(strides) < 0:
        return f"has the negative stride {min(strides)}"
    return ""


def dtype_name(schema_name: str, at: Path) -> str:
    if schema_name in dtypes.FROM_SCHEMA:
        return dtypes.FROM_SCHEMA[schema_name]
    if schema_name in ("DTYPE_INVALID", "DTYPE_UNSET"):
        raise CaseError(f"{schema_name} is not a type that a tensor can have", at)
    raise CaseError(f"{schema_name} is a vendor's quantised type, which is not supported", at)
