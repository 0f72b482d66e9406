"""An op: its signature, its reference, and what it knows about valid data."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from opcase.errors import DeclarationError, suggestion
from opcase.ops import dtypes as element_types
from opcase.ops.expression import Expression, ExpressionError, parse_expression
from opcase.ops.hook import Hook
from opcase.ops.keywords import Function as Function
from opcase.ops.keywords import OpKeywords, Tensor
from opcase.ops.params import RESERVED, Param, declared_params
from opcase.ops.signature import TensorType, parse_type
from opcase.ops.spec import LAYOUTS

TENSOR_FACTS = ("dtype", "layout", "shape", "present")


class Op:
    """A checked declaration. It takes `opcase.op`'s keywords, and the fields of its message."""

    def __init__(self, reference: Function, fields: Sequence[Param] = (), **keywords: Any) -> None:
        stated = OpKeywords(**keywords)
        self.name: str = stated.name or reference.__name__
        self.reference = reference
        self.doc = inspect.getdoc(reference) or ""
        self.inputs = _types(stated.inputs)
        self.outputs = _types(stated.outputs)
        self.tensors = self.inputs | {k: v for k, v in self.outputs.items() if k not in self.inputs}
        self.dtypes = {variable: tuple(names) for variable, names in (stated.dtypes or {}).items()}
        self.dims_of = dict(stated.dims_of or {})
        self.forward = stated.forward
        self.gradients = dict(stated.gradients or {})
        self.message = stated.message
        self.params = declared_params(reference, fields)
        self.opt_in = tuple(stated.opt_in)
        self.keywords = keywords_of(reference, len(self.inputs), self.params, f"op {self.name}")
        self._read_tensors(stated)
        try:
            self._read_rules(stated)
        except ExpressionError as error:
            self._reject(str(error))
        self._find_symbols()
        self._check_reference()
        self._check_names()
        self._check_rules()
        hints = stated.hints or ()
        self._known("parameter", hints, self.params)
        understood = {*hints, *self._names_in_use()}
        # The message's fields that the op neither reads nor lists as hints.
        self.ignored = [field.name for field in fields if field.name not in understood]
        # An op that lists no hints leaves such fields to its kernels.
        self.unsupported = [] if stated.hints is None else self.ignored

    def _read_tensors(self, stated: OpKeywords) -> None:
        layouts = self._by_tensor(stated, "layouts")
        # A tensor may name another, whose choices it shares and whose layout it takes by default.
        self.layout_leaders = {k: v for k, v in layouts.items() if isinstance(v, str)}
        self.layouts = {k: tuple(layouts.get(self.layout_leaders.get(k, k), ())) for k in layouts}
        self.special: dict[str, Sequence[float]] = self._by_tensor(stated, "special")
        self.data = _hooks(self._by_tensor(stated, "data"))
        self.unread = _hooks(self._by_tensor(stated, "unread"))
        self.accept = _hooks(self._by_tensor(stated, "accept"))

    def _by_tensor(self, stated: OpKeywords, argument: str) -> dict[str, Any]:
        """One of Tensor's arguments, joined with the op's keyword of that name."""
        found = dict(getattr(stated, argument) or {})
        for name, tensor in (*stated.inputs.items(), *stated.outputs.items()):
            value = getattr(tensor, argument, None)
            if value is not None and found.setdefault(name, value) is not value:
                self._reject(f"the {argument} of {name} is given twice")
        return found

    def _read_rules(self, stated: OpKeywords) -> None:
        self.derived = _hooks(stated.derived or {})
        self.defaults = {
            name: Hook(value) if callable(value) else value
            for name, value in (stated.defaults or {}).items()
        }
        rules = [stated.where] if isinstance(stated.where, str) else stated.where
        self.where = [parse_expression(rule) for rule in rules]
        self.check = Hook(stated.check) if stated.check else None
        in_place = stated.in_place or {}
        self.in_place = Hook(in_place) if callable(in_place) else dict(in_place)
        self.invariants = [Hook(function) for function in stated.invariants]
        self.work = Hook(stated.work) if stated.work else None

    def _find_symbols(self) -> None:
        types = self.tensors.values()
        named = [symbol for t in types for dim in t.dims for symbol in dim.names]
        given = {*self.params, *self.derived, *self.dtypes}
        # Sizes that a case may choose. Those in `stars` stand for any number of axes.
        self.symbols = tuple(
            s for s in dict.fromkeys([*named, *self.defaults]) if s not in given and "." not in s
        )
        self.plain_sizes = {dim.text for t in types for dim in t.dims if dim.is_name}
        self.stars = {t.dims[t.star].text for t in types if t.star is not None}
        self.stars |= {s for s in self.symbols if isinstance(self.defaults.get(s), tuple)}
        facts = {f"{tensor}.{fact}" for tensor in self.tensors for fact in TENSOR_FACTS}
        # All that an expression may name.
        self.names = given | {*self.symbols} | facts

    def _conditions(self) -> list[Expression]:
        return [*self.where, *(t.condition for t in self.tensors.values() if t.condition)]

    def _hooks_with_offers(self) -> list[tuple[Hook, set[str]]]:
        """Each hook, with the names that it may ask for."""
        values = {*self.names, *self.inputs, "spec"}
        groups = (
            ((*self.derived.values(), *self.defaults.values(), self.in_place), self.names),
            ((self.check, self.work), {*self.names, "spec"}),
            (self.data.values(), {*values, "rng", "shape"}),
            (self.unread.values(), values),
            ((*self.accept.values(), *self.invariants), {*values, "out", "expected", "roundoff"}),
        )
        return [
            (hook, offered) for hooks, offered in groups for hook in hooks if isinstance(hook, Hook)
        ]

    def _names_in_use(self) -> set[str]:
        """What the reference, the types, the rules and the hooks ask for."""
        readers: list[Expression | Hook] = [*self._conditions()]
        readers += [dim for declared in self.tensors.values() for dim in declared.dims]
        readers += [hook for hook, _ in self._hooks_with_offers()]
        return {*self.keywords, *(name for reader in readers for name in reader.names)}

    def _check_reference(self) -> None:
        if "out" in self.keywords:
            self._reject("a reference returns its outputs; drop `out`")
        arguments = list(inspect.signature(self.reference).parameters)
        taken, others = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        if taken != list(self.inputs) and set(taken) == set(self.inputs):
            self._reject(
                f"inputs arrive by position, as {', '.join(self.inputs)}, "
                f"but the reference takes {', '.join(taken)}"
            )
        for rule in self._conditions():
            for name in set(rule.names).intersection(others) - self.names:
                self._reject(f"to make {name} a parameter, put * before it")

    def _check_names(self) -> None:
        if not self.outputs:
            raise DeclarationError(f"op {self.name} declares no output")
        for name in {*self.tensors, *self.symbols} & {*RESERVED, *self.params}:
            self._reject(f"the name {name} is reserved or used twice")
        listed = (dtype for choices in self.dtypes.values() for dtype in choices)
        self._known("dtype", listed, element_types.NAMES)
        variables = (*element_types.NAMES, *self.dtypes, *self.derived)
        self._known("dtype", (t.dtype for t in self.tensors.values()), variables)
        self._known("layout", (tag for tags in self.layouts.values() for tag in tags), LAYOUTS)
        for name in {*self.data, *self.special, *self.unread} & (self.tensors.keys() - self.inputs):
            self._reject(f"data, special and unread are for inputs, and {name} is an output")
        for name in self.accept.keys() & (self.tensors.keys() - self.outputs):
            self._reject(f"accept is for outputs, and {name} is an input")
        self._known("input", (*self.data, *self.special, *self.unread, *self.dims_of), self.inputs)
        self._known("output", (*self.accept, *self.dims_of.values()), self.outputs)
        self._known("tensor", (*self.layouts, *self.layout_leaders.values()), self.tensors)
        self._known("parameter", self.opt_in, self.params)
        self._known("tensor", self.gradients, self.tensors)
        if isinstance(self.in_place, dict):
            self._known("output", self.in_place, self.outputs)
            self._known("input", self.in_place.values(), self.inputs)
        if bool(self.forward) != bool(self.gradients):
            self._reject("`forward` and `gradients` go together")

    def _check_rules(self) -> None:
        for rule in self._conditions():
            self._known(f"name in {rule.text!r}:", rule.names, self.names)
            if problem := self.misspelling(rule):
                self._reject(problem)
        for hook, offered in self._hooks_with_offers():
            self._known(f"argument of {hook.name}:", hook.required, offered)

    def _reject(self, problem: str) -> NoReturn:
        raise DeclarationError(f"op {self.name}: {problem}") from None

    def _known(self, what: str, names: Iterable[str], known: Iterable[str]) -> None:
        known = sorted(known)
        for name in names:
            if name not in known:
                self._reject(f"unknown {what} {name}{suggestion(name, known)}")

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

    @property
    def always_in_place(self) -> set[str]:
        """The outputs that are in place whatever the parameters."""
        declared = self.in_place if isinstance(self.in_place, dict) else ()
        return {*(name for name in self.outputs if name in self.inputs), *declared}

    def aliases(self, scope: Mapping[str, Any]) -> dict[str, str]:
        """For each output that is in place, the input whose buffer it is."""
        declared = self.in_place(scope) if isinstance(self.in_place, Hook) else self.in_place
        return {name: name for name in self.outputs if name in self.inputs} | dict(declared)


def _types(tensors: Mapping[str, str | Tensor]) -> dict[str, TensorType]:
    return {
        name: parse_type(tensor.type if isinstance(tensor, Tensor) else tensor)
        for name, tensor in tensors.items()
    }


def _hooks(sources: Mapping[str, Function | str]) -> dict[str, Hook]:
    return {name: Hook(source) for name, source in sources.items()}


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
    if any(a.kind is a.VAR_KEYWORD for a in arguments):
        named += params
    return tuple(dict.fromkeys(named))
