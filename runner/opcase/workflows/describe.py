"""An op's declaration, for a person: its page in the manual, and a first case."""

from collections.abc import Iterator
from typing import Any

from opcase.case.plan import Plan, make_plan
from opcase.case.writer import VALUE_FIELDS
from opcase.errors import CaseError, UsageError
from opcase.harness.guards import default_drafts
from opcase.ops.dtypes import TO_SCHEMA
from opcase.ops.op import Op
from opcase.ops.params import REQUIRED
from opcase.ops.registry import registry

_EXAMPLE_VALUES = {int: 1, float: 1.0, bool: False, str: ""}


def headline(op: Op) -> str:
    def listed(types: dict[str, Any]) -> str:
        return ", ".join(f"[{n}]" if t.optional or t.condition else n for n, t in types.items())

    return f"{op.name}({listed(op.inputs)}) -> {listed(op.outputs)}"


def page(op: Op) -> str:
    """Markdown that also reads well in a terminal."""
    sections = [f"## {op.name}", op.doc, "```", *_declaration(op), "```"]
    return "\n\n".join(filter(None, [*sections[:2], "\n".join(sections[2:])]))


def _declaration(op: Op) -> Iterator[str]:
    rows = [("input", f"{name}: {declared.text}") for name, declared in op.inputs.items()]
    in_place = {*op.inputs, *(op.in_place if isinstance(op.in_place, dict) else ())}
    for name, declared in op.outputs.items():
        rows.append(("output", f"{name}: {declared.text}" + ", in place" * (name in in_place)))
    rows += [("dtype", f"{name}: {', '.join(choices)}") for name, choices in op.dtypes.items()]
    rows += [("layout", f"{name}: {', '.join(tags)}") for name, tags in op.layouts.items()]
    hints = [name for name in op.params if name not in op.keywords and op.message]
    for name, param in op.params.items():
        if name not in hints:
            default = "" if param.default is REQUIRED else f" = {_shown(param.default)}"
            rows.append(("param", f"{name}: {param.type_name}{default}"))
    rows += (
        [("message", op.message + (f", also {', '.join(hints)}" if hints else ""))]
        if op.message
        else []
    )
    rows += [("where", rule.text) for rule in op.where]
    rows += [("forward", op.forward)] if op.forward else []
    rows.append(("backends", ", ".join(registry.backends(op.name))))
    return (f"{kind:9}{text}" for kind, text in rows)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def first_case(op: Op) -> str:
    needed = {
        name: param.convert((param.choices or (_EXAMPLE_VALUES[param.kind],))[:1])
        for name, param in op.params.items()
        if param.default is REQUIRED and name not in op.defaults
    }
    plan = _valid_plan(op, needed)
    lines = [
        f"# {line}".rstrip() for line in (headline(op), *op.doc.splitlines(), "", *_declaration(op))
    ]
    lines += [
        f'op_name: "{op.name}"',
        "",
        "# Sizes. The op supplies the tensors, and valid data for them.",
    ]
    lines += [_entry("size", name, plan.scope[name]) for name in op.symbols]
    optional = [name for name in plan.inputs if op.inputs[name].optional]
    lines += ["", "# An optional input is present once the case mentions it."] * bool(optional)
    lines += [f'input {{ id: "{name}" }}' for name in optional]
    lines += [
        "",
        "# Each point of a sweep is a test. Sizes, parameters and layouts can be swept too.",
    ]
    for variable in list(op.dtypes)[:1]:
        names = ", ".join(TO_SCHEMA[dtype] for dtype in op.dtypes[variable])
        lines += [f'sweep {{ name: "{variable}" dtypes: [{names}] }}', "on_invalid: DROP"]
    lines.append('# sweep { name: "seed" ints: [1, 2, 3] }')
    shown = [name for name in op.keywords if plan.params.get(name) not in (None, ())]
    lines += ["", "# Parameters; those in comments are at their defaults."] * bool(shown)
    lines += [
        "# " * (name not in needed) + _entry("param", name, plan.params[name]) for name in shown
    ]
    for name in list(plan.inputs)[:1]:
        data = "random_data { distribution: GAUSSIAN mu: 0 sigma: 2 }"
        lines += ["", "# Data of your own:", f'# input {{ id: "{name}" {data} }}']
    return "\n".join(lines) + "\n"


def _valid_plan(op: Op, values: dict[str, Any]) -> Plan:
    for draft in default_drafts(op):
        draft.values |= values
        try:
            if not (plan := make_plan(draft)).fault:
                return plan
        except CaseError:
            continue
    raise UsageError(f"{op.name} has no valid default call; give the op `defaults`")


def _entry(kind: str, name: str, value: Any) -> str:
    items = value if isinstance(value, tuple) else (value,)
    field = VALUE_FIELDS[type(items[0]) if items else int]
    words = [f'"{i}"' if isinstance(i, str) else _shown(i).lower() for i in items]
    listed = f"[{', '.join(words)}]" if isinstance(value, tuple) else words[0]
    return f'{kind} {{ name: "{name}" {field}: {listed} }}'
