"""An op's declaration, for a person: its page in the manual, and a first case."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from opcase.arrays.dtypes import TO_SCHEMA
from opcase.case.plan import Plan, make_plan
from opcase.case.writer import VALUE_FIELDS
from opcase.errors import CaseError, UsageError
from opcase.generate.refusals import default_drafts
from opcase.ops.expression import as_multiple
from opcase.ops.op import Op
from opcase.ops.params import REQUIRED
from opcase.ops.registry import registry
from opcase.ops.signature import listed_names

SCHEMA_FILE = "opcase/case.proto"
# By these two lines an editor finds the schema, and completes and checks the fields.
_HEADER = (f"proto-file: {SCHEMA_FILE}", "proto-message: opcase.Node")
_EXAMPLE_VALUES = {int: 1, float: 1.0, bool: False, str: ""}


def headline(op: Op) -> str:
    return f"{op.name}({_listed(op, op.stated.inputs)}) -> {_listed(op, op.stated.outputs)}"


def _listed(op: Op, names: Iterable[str]) -> str:
    return ", ".join(
        f"{name}..." if name in op.lists else listed_names({name: op.tensors[name]})
        for name in names
    )


def page(op: Op) -> str:
    """Markdown that also reads well in a terminal."""
    block = "\n".join(["```", *_declaration(op), "```"])
    return "\n\n".join(filter(None, [f"## {op.name}", op.doc, block]))


def _declaration(op: Op) -> list[str]:
    return [f"{kind:9}{text}" for kind, text in _rows(op)]


def _rows(op: Op) -> Iterator[tuple[str, str]]:
    for name in op.stated.inputs:
        remark = ", may be overwritten" if name in op.scratch else ""
        yield "input", f"{name}: {op.type_texts[name]}{remark}"
    for name in op.stated.outputs:
        remarks = {
            "in place": name in op.always_in_place,
            "starts as zeros": name in op.zeroed,
            "in any order": name in op.unordered,
            "partly unspecified": name in op.unspecified,
        }
        said = [words for words, is_so in remarks.items() if is_so]
        yield "output", ", ".join([f"{name}: {op.type_texts[name]}", *said])
    for name, choices in op.dtypes.items():
        yield "dtype", f"{name}: {', '.join(choices)}"
    for name, tags in op.layouts.items():
        plain = f"; ARRAY is {op.own_layouts[name]}" if name in op.own_layouts else ""
        yield "layout", f"{name}: {', '.join(tags)}{plain}"
    fixed = {name: tag for name, tag in op.own_layouts.items() if name not in op.layouts}
    for tag in dict.fromkeys(fixed.values()):
        yield "layout", f"{', '.join(name for name in fixed if fixed[name] == tag)}: {tag}"
    if op.stated.decided_per is not None:
        dims = ", ".join(op.stated.decided_per)
        yield "ties", "either side passes, as a whole answer" + (dims and f" for each {dims}")
    yield from _parameter_rows(op)
    for rule in op.where:
        yield "where", rule.text
    if op.forward:
        yield "forward", op.forward
    yield "backends", ", ".join(registry.backends(op.name))


def _parameter_rows(op: Op) -> Iterator[tuple[str, str]]:
    """In full for those that the reference takes, and by name for a message's other fields."""
    others = []
    for name, param in op.params.items():
        if name in op.keywords or not op.message:
            default = "" if param.default is REQUIRED else f" = {_shown(param.default)}"
            yield "param", f"{name}: {param.type_name}{default}"
        elif name not in op.unsupported:
            others.append(name)
    if op.message:
        yield "message", f"{op.message}, also {', '.join(others)}" if others else op.message
    if op.unsupported:
        yield "refused", ", ".join(op.unsupported)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def first_case(op: Op) -> str:
    """The text that `opcase new` writes: a commented case that passes."""
    needed = {
        name: param.convert(param.choices[0] if param.choices else _EXAMPLE_VALUES[param.kind])
        for name, param in op.params.items()
        if param.default is REQUIRED and name not in op.defaults
    }
    plan = _dividing_evenly(_valid_plan(op, needed), needed)
    about = (*_HEADER, "", headline(op), *op.doc.splitlines(), "", *_declaration(op))
    lines = [*(f"# {line}".rstrip() for line in about), f'op_name: "{op.name}"']
    for comment, entries in _sections(plan, needed):
        if entries:
            lines += ["", f"# {comment}", *entries]
    return "\n".join(lines) + "\n"


def _sections(plan: Plan, needed: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The parts of a first case, each with the comment that introduces it."""
    op = plan.op
    sizes = [_entry("size", name, plan.scope[name]) for name in op.symbols]
    yield "Sizes. The op supplies the tensors, and valid data for them.", sizes

    optional = [f'input {{ id: "{name}" }}' for name in plan.inputs if op.inputs[name].optional]
    yield "An optional input is present once the case mentions it.", optional

    sweeps = []
    for variable in list(op.dtypes)[:1]:
        names = ", ".join(TO_SCHEMA[dtype] for dtype in op.dtypes[variable])
        sweeps += [f'sweep {{ name: "{variable}" dtypes: [{names}] }}', "on_invalid: DROP"]
    sweeps.append('# sweep { name: "seed" ints: [1, 2, 3] }')
    yield "Each point of a sweep is a test. Sizes, parameters and layouts can be swept too.", sweeps

    params = []
    for name in op.keywords:
        if plan.params.get(name) not in (None, ()):
            entry = _entry("param", name, plan.params[name])
            params.append(entry if name in needed else f"# {entry}")
    yield "Parameters; those in comments are at their defaults.", params

    data = "random_data { distribution: GAUSSIAN mu: 0 sigma: 2 }"
    yield "Data of your own:", [f'# input {{ id: "{name}" {data} }}' for name in plan.inputs][:1]


def _valid_plan(op: Op, values: dict[str, Any]) -> Plan:
    for draft in default_drafts(op):
        draft.values |= values
        try:
            if not (plan := make_plan(draft)).fault:
                return plan
        except CaseError:
            continue
    raise UsageError(f"{op.name} has no valid default call; give the op `defaults`")


def _dividing_evenly(plan: Plan, values: dict[str, Any]) -> Plan:
    """An op with a dim such as `K // 32` seldom means to drop a remainder, though it may.

    The planner cannot do this itself, since other default sizes would change existing short cases.
    """
    op, inexact = plan.op, plan.inexact_quotients()
    sizes = {
        symbol: as_multiple(plan.scope[symbol], (d for s, d in inexact if s == symbol), plan.scope)
        for symbol, _ in inexact
        if symbol not in op.defaults
    }
    if sizes:
        with suppress(UsageError):
            return _valid_plan(op, values | {s: plan.scope[s] for s in op.symbols} | sizes)
    return plan


def _entry(kind: str, name: str, value: Any) -> str:
    items = value if isinstance(value, tuple) else (value,)
    field = VALUE_FIELDS[type(items[0]) if items else int]
    words = [f'"{i}"' if isinstance(i, str) else _shown(i).lower() for i in items]
    listed = f"[{', '.join(words)}]" if isinstance(value, tuple) else words[0]
    return f'{kind} {{ name: "{name}" {field}: {listed} }}'
