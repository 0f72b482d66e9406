"""An op: its signature, its reference, and what it knows about valid data."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opcase import schema
from opcase.errors import DeclarationError, suggestion
from opcase.ops import dtypes as element_types
from opcase.ops.expression import Expression, ExpressionError, parse_expression
from opcase.ops.hook import Hook
from opcase.ops.params import RESERVED, declared_params
from opcase.ops.signature import parse_type
from opcase.ops.spec import LAYOUTS

Function = Callable[..., Any]
TENSOR_FACTS = ("dtype", "layout", "shape", "present")


class Op:
    """The checked arguments of `opcase.op`, which documents them."""

    def __init__(
        self,
        reference: Function,
        *,
        name: str,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        dtypes: Mapping[str, Sequence[str]],
        layouts: Mapping[str, Sequence[str] | str],
        derived: Mapping[str, Function | str],
        defaults: Mapping[str, Any],
        where: Sequence[str],
        check: Function | None,
        in_place: Mapping[str, str] | Function,
        dims_of: Mapping[str, str],
        data: Mapping[str, Function],
        unread: Mapping[str, Function],
        accept: Mapping[str, Function],
        invariants: Sequence[Function],
        forward: str | None,
        gradients: Mapping[str, str],
        special: Mapping[str, Sequence[float]],
        opt_in: Sequence[str],
        work: Function | str | None,
        message: str | None,
    ) -> None:
        self.name = name
        self.reference = reference
        self.doc = inspect.getdoc(reference) or ""
        self.inputs = {tensor: parse_type(text) for tensor, text in inputs.items()}
        self.outputs = {tensor: parse_type(text) for tensor, text in outputs.items()}
        self.tensors = {**self.inputs, **{k: v for k, v in self.outputs.items() if k not in inputs}}
        self.dtypes = {variable: tuple(names) for variable, names in dtypes.items()}
        # A tensor may name another, whose choices it shares and whose layout it takes by default.
        self.layout_leaders = {k: v for k, v in layouts.items() if isinstance(v, str)}
        self.layouts = {k: tuple(layouts.get(self.layout_leaders.get(k, k), ())) for k in layouts}
        if message is None and f"{name}_param" in schema.node_class().DESCRIPTOR.fields_by_name:
            message = f"{name}_param"
        self.message = message
        self.params = declared_params(reference, message)
        self.defaults = {k: Hook(v) if callable(v) else v for k, v in defaults.items()}
        self.in_place = Hook(in_place) if callable(in_place) else dict(in_place)
        self.dims_of = dict(dims_of)
        self.special = dict(special)
        self.opt_in = tuple(opt_in)
        self.forward = forward
        self.gradients = dict(gradients)
        try:
            self.derived = {symbol: Hook(source) for symbol, source in derived.items()}
            self.where = [parse_expression(rule) for rule in where]
            self.work = Hook(work) if work else None
        except ExpressionError as error:
            raise DeclarationError(f"op {name}: {error}") from None
        self.check = Hook(check) if check else None
        self.data = {tensor: Hook(function) for tensor, function in data.items()}
        self.unread = {tensor: Hook(function) for tensor, function in unread.items()}
        self.accept = {tensor: Hook(function) for tensor, function in accept.items()}
        self.invariants = [Hook(function) for function in invariants]
        self.keywords = keywords_of(reference, len(inputs), self.params, f"op {name}")

        types = self.tensors.values()
        named = [symbol for t in types for dim in t.dims for symbol in dim.names]
        given = {*self.params, *self.derived, *self.dtypes}
        # Sizes that a case may choose. Those in `stars` stand for any number of axes.
        self.symbols = tuple(
            s for s in dict.fromkeys([*named, *defaults]) if s not in given and "." not in s
        )
        self.plain_sizes = {dim.text for t in types for dim in t.dims if dim.is_name}
        self.stars = {t.dims[t.star].text for t in types if t.star is not None}
        self.stars |= {s for s in self.symbols if isinstance(defaults.get(s), tuple)}
        self.names = (
            given | {*self.symbols} | {f"{t}.{f}" for t in self.tensors for f in TENSOR_FACTS}
        )
        self._check_names()

    def _check_names(self) -> None:
        if not self.outputs:
            raise DeclarationError(f"op {self.name} declares no output")
        if "out" in self.keywords:
            raise DeclarationError(f"op {self.name}: a reference returns its outputs; drop `out`")
        arguments = list(inspect.signature(self.reference).parameters)
        if (taken := arguments[: len(self.inputs)]) != [*self.inputs] and {*taken} == {
            *self.inputs
        }:
            raise DeclarationError(
                f"op {self.name}: inputs arrive by position, as {', '.join(self.inputs)}, "
                f"but the reference takes {', '.join(taken)}"
            )
        for name in {*self.tensors, *self.symbols} & {*RESERVED, *self.params}:
            raise DeclarationError(f"op {self.name}: the name {name} is reserved or used twice")
        listed = (dtype for choices in self.dtypes.values() for dtype in choices)
        self._known("dtype", listed, element_types.NAMES)
        variables = (*element_types.NAMES, *self.dtypes, *self.derived)
        self._known("dtype", (t.dtype for t in self.tensors.values()), variables)
        self._known("layout", (tag for tags in self.layouts.values() for tag in tags), LAYOUTS)
        self._known("input", (*self.data, *self.special, *self.unread, *self.dims_of), self.inputs)
        self._known("output", (*self.accept, *self.dims_of.values()), self.outputs)
        self._known("tensor", (*self.layouts, *self.layout_leaders.values()), self.tensors)
        self._known("parameter", self.opt_in, self.params)
        self._known("tensor", self.gradients, self.tensors)
        if isinstance(self.in_place, dict):
            self._known("output", self.in_place, self.outputs)
            self._known("input", self.in_place.values(), self.inputs)
        conditions = [t.condition for t in self.tensors.values() if t.condition]
        for rule in (*self.where, *conditions):
            for name in set(rule.names).intersection(arguments[len(self.inputs) :]) - self.names:
                raise DeclarationError(
                    f"op {self.name}: to make {name} a parameter, put * before it"
                )
            self._known(f"name in {rule.text!r}:", rule.names, self.names)
            if problem := self.misspelling(rule):
                raise DeclarationError(f"op {self.name}: {problem}")
        values = {*self.names, *self.inputs, "spec"}
        for hooks, offered in (
            ((*self.derived.values(), *self.defaults.values(), self.in_place), self.names),
            ((self.check, self.work), {*self.names, "spec"}),
            (self.data.values(), {*values, "rng", "shape"}),
            (self.unread.values(), values),
            ((*self.accept.values(), *self.invariants), {*values, "out", "expected", "roundoff"}),
        ):
            for hook in hooks:
                if isinstance(hook, Hook):
                    self._known(f"argument of {hook.name}:", hook.required, offered)
        if bool(self.forward) != bool(self.gradients):
            raise DeclarationError(f"op {self.name}: `forward` and `gradients` go together")

    def _known(self, what: str, names: Iterable[str], known: Iterable[str]) -> None:
        known = sorted(known)
        for name in names:
            if name not in known:
                hint = suggestion(name, known)
                raise DeclarationError(f"op {self.name}: unknown {what} {name}{hint}")

    def misspelling(self, expression: Expression) -> str:
        """What is wrong with a comparison such as F == 'half', which would never hold."""
        for name, word in expression.words:
            param = self.params.get(name)
            known: Sequence[str] = ()
            if name in self.dtypes or name.endswith(".dtype"):
                known = element_types.NAMES
            elif name.endswith(".layout"):
                known = LAYOUTS
            elif param and param.kind is str:
                known = param.choices
            if word and known and word not in known:
                return f"{name} is never {word!r}{suggestion(word, known)}"
        return ""

    def derives(self, name: str) -> bool:
        """Whether the data that the op supplies for an input depends on its other inputs."""
        return name in self.data and not self.inputs.keys().isdisjoint(self.data[name].names)

    def aliases(self, scope: Mapping[str, Any]) -> dict[str, str]:
        """For each output that is in place, the input whose buffer it is."""
        declared = self.in_place(scope) if isinstance(self.in_place, Hook) else self.in_place
        return {name: name for name in self.outputs if name in self.inputs} | dict(declared)


def source_file(function: Function) -> str:
    """Empty for a callable that has none."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return str(code.co_filename) if code else ""


def keywords_of(
    function: Function, inputs: int, params: Iterable[str], who: str
) -> tuple[str, ...]:
    """The keywords to pass to a function. Raises if it cannot be called as the op demands."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # a builtin, which gets the inputs alone
        return ()
    arguments = list(signature.parameters.values())
    offered = [*params, *RESERVED]
    positional = [a for a in arguments if a.kind in (a.POSITIONAL_ONLY, a.POSITIONAL_OR_KEYWORD)]
    takes_inputs = positional[:inputs]
    rest = [a for a in arguments if a not in takes_inputs and a.kind is not a.VAR_POSITIONAL]
    problem = ""
    if any(a.name in offered for a in takes_inputs) or (
        len(positional) < inputs and not any(a.kind is a.VAR_POSITIONAL for a in arguments)
    ):
        problem = f"it must take {inputs} inputs by position"
    for argument in rest:
        needed = argument.default is argument.empty and argument.kind is not argument.VAR_KEYWORD
        if needed and (argument.name not in offered or argument.kind is argument.POSITIONAL_ONLY):
            problem = f"nothing supplies {argument.name}{suggestion(argument.name, offered)}"
    if problem:
        name = getattr(function, "__name__", "it")
        raise DeclarationError(f"{who}: {name}{signature} does not fit: {problem}")
    named = [a.name for a in rest if a.name in offered and a.kind is not a.POSITIONAL_ONLY]
    everything = any(a.kind is a.VAR_KEYWORD for a in arguments)
    return tuple(dict.fromkeys([*named, *(params if everything else ())]))
