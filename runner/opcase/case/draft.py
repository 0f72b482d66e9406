"""What a case states, by the names in its op's signature. `plan` fills in the rest."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from opcase import schema
from opcase.arrays import dtypes
from opcase.arrays.spec import LAYOUT_FROM_SCHEMA, Shape
from opcase.case.nodes import data_field, unknown_numbers
from opcase.case.scan import FieldPath
from opcase.errors import CaseError, counted, suggestion
from opcase.ops.expression import ExpressionError
from opcase.ops.lists import MOST_ITEMS
from opcase.ops.message import field_value
from opcase.ops.op import Op
from opcase.ops.signature import TensorType, listed_names
from opcase.schema import Message

# NumPy 1 allows no more.
MOST_AXES = 32
# NumPy cannot describe more, even where it would take no memory.
MOST_SPAN = 1 << 56
_NOT_PARAMETERS = ("test_param", "handle_param")


class TensorDraft(NamedTuple):
    """What a case states about one tensor. None stands for "not stated"."""

    shape: Shape | None = None
    # Numbers, or the name of a style.
    strides: Shape | str | None = None
    dtype: str | None = None
    layout: str | None = None
    present: bool | None = None
    # The tensor's entry in the file, and the field there that has its data.
    entry: Message = None
    source: str = ""
    at: FieldPath = ()


UNSTATED = TensorDraft()
_ABSENT = TensorDraft(present=False)


class Mutation(NamedTuple):
    """How a generated guard came about."""

    # The valid call, whose values the guard keeps so that nothing else is wrong with it.
    original: "Draft"
    # The tensor or parameter that was changed.
    subject: str


@dataclass
class Draft:
    """What a case states about one call."""

    op: Op
    node: Message
    # Every input, and the outputs that have names of their own.
    tensors: dict[str, TensorDraft] = field(default_factory=dict)
    # The outputs as listed, for their stored values and thresholds.
    outputs: dict[str, TensorDraft] = field(default_factory=dict)
    # Size symbols, dtype variables and parameters.
    values: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    # The case file that the paths of data files start from.
    file: Path = Path()
    mutation: Mutation | None = None
    # Whether it has other dtypes than the op's first, to suit a kernel. The case's stored outputs
    # and thresholds were not made for those.
    is_retyped: bool = False

    def copy(self) -> "Draft":
        return replace(self, tensors=dict(self.tensors), values=dict(self.values))

    def change(self, name: str, **facts: Any) -> None:
        self.tensors[name] = self.tensors.get(name, UNSTATED)._replace(**facts)


def draft_of(op: Op, node: Message, file: Path) -> Draft:
    for name, misread in unknown_numbers(node):
        if misread:
            raise CaseError(f"{name} is not a value that the schema knows")
    if node.HasField("expect_error") and not node.expect_error.HasField("status"):
        raise CaseError(
            "expect_error needs a status: BAD_PARAM or NOT_SUPPORTED", ("expect_error",)
        )
    draft = Draft(op, node, values=_stated_values(op, node), seed=node.seed, file=file)
    scope = {name: param.default for name, param in op.params.items()} | draft.values
    draft.tensors = _assigned(op.inputs, node, "input", scope, ())
    scope |= {f"{name}.present": draft.tensors.get(name, UNSTATED).present for name in op.inputs}
    draft.outputs = _assigned(op.outputs, node, "output", scope, tuple(op.always_in_place))
    for name, output in draft.outputs.items():
        if name not in op.inputs:
            draft.tensors[name] = output
    return draft


def _holds_parameters(field_name: str) -> bool:
    return field_name.endswith("_param") and field_name not in _NOT_PARAMETERS


def unread_messages(draft: Draft) -> list[str]:
    """The parameter messages that a case fills in, and that are not its op's."""
    if draft.node.reuse:
        return []
    return [
        each.name
        for each, block in draft.node.ListFields()
        if _holds_parameters(each.name) and each.name != draft.op.message and block.ListFields()
    ]


def _stated_values(op: Op, node: Message) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for each, block in node.ListFields():
        if each.name == op.message:
            stated = block.ListFields()
            values |= {f.name: field_value(f, v) for f, v in stated if f.name in op.params}
        elif node.reuse and _holds_parameters(each.name):
            values |= _reused_values(op, each.name, block)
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


def _reused_values(op: Op, message: str, block: Message) -> dict[str, Any]:
    """The fields of another op's message set the parameters that have their names."""
    values = {}
    for each, value in block.ListFields():
        if each.name not in op.params:
            raise CaseError(f"{op.name} has no param {each.name}", (message,))
        try:
            values[each.name] = converted(op, each.name, field_value(each, value))
        except ValueError as error:
            raise CaseError(str(error), (message,)) from None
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
    """Which of the op's inputs or outputs each entry is. A case need not list the `unlisted`.

    Entries bind by name where their ids allow it. MLU-OPS' cases state every shape and dtype, and
    bind by position whatever their ids are, so such a case does that here too.
    """
    entries = [_read(entry, (side, index)) for index, entry in enumerate(getattr(node, side))]
    while len(entries) > len(types) and entries[-1].present is False:
        entries.pop()
    ids = [draft.entry.id for draft in entries]
    are_names = len(set(ids)) == len(ids) and all(name in types for name in ids)
    are_complete = all(d.present is False or None not in (d.shape, d.dtype) for d in entries)
    # Positions are those of another op, or among the items of lists that may have any length.
    only_by_name = bool(node.reuse) or len(types) >= MOST_ITEMS
    if only_by_name:
        _reject_unknown_ids(types, [draft for draft in entries if draft.present], side)
    are_in_order = ids == [name for name in types if name in ids]
    if are_names and (are_in_order or not are_complete or only_by_name):
        return _by_name(types, entries)
    names = _by_position(types, entries, scope, unlisted)
    has_typo = any(
        d.present and d.shape is None and d.entry.id not in (*types, "") for d in entries
    )
    if names is not None and (are_complete or len(names) == len(types)) and not has_typo:
        absent = {name: _ABSENT for name in types if name not in (*names, *unlisted)}
        return absent | dict(zip(names, entries, strict=True))
    if are_names:
        return _by_name(types, entries)
    if not are_complete:
        _reject_unknown_ids(types, entries, side)
    problem = f"the case lists {counted(len(entries), side)}, but the op has {len(types)}"
    raise CaseError(f"{problem}: {listed_names(types)}", (side, 0))


def _reject_unknown_ids(
    types: Mapping[str, TensorType], entries: list[TensorDraft], side: str
) -> None:
    for draft in entries:
        if draft.entry.id not in types:
            hint = suggestion(draft.entry.id, types)
            raise CaseError(f"the op has no {side} {draft.entry.id!r}{hint}", draft.at)


def _by_name(types: Mapping[str, TensorType], entries: list[TensorDraft]) -> dict[str, TensorDraft]:
    """A tensor that has a condition is present only where that holds, even if it is named."""
    named = {draft.entry.id: draft for draft in entries}
    for name, draft in named.items():
        follows_condition = types[name].condition is not None and not types[name].optional
        named[name] = draft._replace(present=None if follows_condition else True)
    return named


def _by_position(
    types: Mapping[str, TensorType],
    entries: list[TensorDraft],
    scope: Mapping[str, Any],
    unlisted: Sequence[str],
) -> list[str] | None:
    """The tensors that the entries most plausibly are, when optional ones are left out."""

    def plausibility(names: list[str]) -> tuple[int, int, int]:
        """How many conditions, ranks and ids agree."""
        pairs = [(n, d) for n, d in zip(names, entries, strict=True) if d.present]
        presence = {f"{name}.present": name in dict(pairs) for name in types}
        conditions = 0
        for name, declared in types.items():
            if declared.condition is None:
                continue
            try:
                wanted = declared.condition(presence | dict(scope))
            except ExpressionError:
                continue
            if bool(wanted) == (name in names):
                conditions += 1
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


def _read(entry: Message, at: FieldPath) -> TensorDraft:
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
    # An empty tensor takes no memory, so the limit on memory would not stop it.
    empty_span = math.prod(filter(None, shape)) if 0 in shape else 0
    if max((empty_span, *map(abs, strides or ()))) > MOST_SPAN:
        return f"has dims or strides over the limit of {MOST_SPAN}"
    return ""


def dtype_name(schema_name: str, at: FieldPath) -> str:
    if schema_name in dtypes.FROM_SCHEMA:
        return dtypes.FROM_SCHEMA[schema_name]
    if schema_name in ("DTYPE_INVALID", "DTYPE_UNSET"):
        raise CaseError(f"{schema_name} is not a type that a tensor can have", at)
    raise CaseError(f"{schema_name} is a vendor's quantised type, which is not supported", at)
