"""An op: its signature, its reference, and what it knows about valid data."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from opcase.arrays import dtypes as element_types
from opcase.arrays.spec import LAYOUTS, TensorSpec
from opcase.errors import DeclarationError, suggestion
from opcase.ops.expression import Expression, ExpressionError, parse_expression
from opcase.ops.hook import Hook
from opcase.ops.keywords import Declared, OpKeywords, Tensor
from opcase.ops.keywords import Function as Function
from opcase.ops.lists import MOST_ITEMS, grouped, members, parse_list, spelt_out
from opcase.ops.op_checks import check_declaration, check_forms
from opcase.ops.params import RESERVED, Param, declared_params
from opcase.ops.signature import TensorType, type_of

TENSOR_FACTS = ("dtype", "layout", "shape", "present")


class Gradients(NamedTuple):
    """The tensors that a derived backward op adds, each by the forward tensor that it is for."""

    # Inputs: the gradients of the forward's outputs.
    incoming: dict[str, str]
    # Outputs: the gradients of its inputs, and before those perhaps its outputs themselves.
    results: dict[str, str]
    copies: dict[str, str]


class Op:
    """A checked declaration. It takes `opcase.op`'s keywords, and the fields of its message."""

    def __init__(self, reference: Function, fields: Sequence[Param] = (), **keywords: Any) -> None:
        self.stated = stated = OpKeywords(**keywords)
        self.name: str = stated.name or reference.__name__
        check_forms(self)
        self.reference, self.framework = reference, stated.framework
        self.doc = inspect.getdoc(reference) or ""
        self.dtypes = {variable: tuple(names) for variable, names in (stated.dtypes or {}).items()}
        self.dims_of = dict(stated.dims_of or {})
        self.forward = stated.forward
        self.gradients = dict(stated.gradients or {})
        # The op that is derived from this one's `differentiable` inputs.
        self.backward: Op | None = None
        self.names_in_other_direction: tuple[list[str], list[str]] = [], []
        # For a backward op that was derived: its forward op, and what it adds.
        self.gradients_of: tuple[Op, Gradients] | None = None
        self.is_for_one_call = any(
            isinstance(t, TensorSpec) for t in _texts(stated.outputs).values()
        )
        # Whether the reference also runs in the call's own dtypes, as model code does.
        self.is_as_written = stated.framework != "numpy" or self.is_for_one_call
        self.random = stated.random
        self.message = stated.message
        self.params = declared_params(reference, fields, stated.outputs)
        self.opt_in = tuple(each for each in stated.opt_in if "=" not in each)
        # Each a parameter and one of its choices.
        self.opt_in_values = [(*each.split("=", 1),) for each in stated.opt_in if "=" in each]
        self.keywords = keywords_of(reference, len(stated.inputs), self.params, f"op {self.name}")
        self._read_types(stated)
        self._read_tensors(stated)
        try:
            self._read_rules(stated)
        except ExpressionError as error:
            self.reject(str(error))
        self._find_symbols()
        check_declaration(self)
        understood = {*(stated.hints or ()), *self._names_in_use()}
        # The message's fields that the op neither reads nor lists as hints.
        self.ignored = [field.name for field in fields if field.name not in understood]
        # An op that lists no hints leaves such fields to its kernels.
        self.unsupported = [] if stated.hints is None else self.ignored

    def _read_types(self, stated: OpKeywords) -> None:
        self.type_texts = _texts(stated.outputs) | _texts(stated.inputs)
        texts = ((name, text) for name, text in self.type_texts.items() if isinstance(text, str))
        found = {name: parse_list(name, text) for name, text in texts}
        self.lists = {name: each for name, each in found.items() if each}
        self.inputs, self.outputs = self._types(stated.inputs), self._types(stated.outputs)
        self.tensors = self.inputs | {k: v for k, v in self.outputs.items() if k not in self.inputs}
        # The outputs whose shape depends on the data.
        self.open_outputs = [name for name, declared in self.outputs.items() if declared.open_dims]
        # The outputs that the reference can be told, to give the rest of that right answer.
        arguments = inspect.signature(self.reference).parameters.values()
        named = [a.name for a in arguments if a.kind is a.KEYWORD_ONLY]
        self.choices = [name for name in named if name in self.outputs and name not in self.inputs]

    def _types(self, tensors: Mapping[str, Declared]) -> dict[str, TensorType]:
        texts: dict[str, str | TensorSpec] = {}
        for name, text in _texts(tensors).items():
            texts |= self.lists[name].items if name in self.lists else {name: text}
        return {name: type_of(text) for name, text in texts.items()}

    def _read_tensors(self, stated: OpKeywords) -> None:
        layouts = self._by_tensor(stated, "layouts")
        # A tensor may name another, whose choices it shares and whose layout it takes by default.
        self.layout_leaders = {k: v for k, v in layouts.items() if isinstance(v, str)}
        self.layouts = {k: tuple(layouts.get(self.layout_leaders.get(k, k), ())) for k in layouts}
        # The layout that ARRAY stands for.
        self.own_layouts: dict[str, str] = self._by_tensor(stated, "layout")
        self.special: dict[str, Sequence[float]] = self._by_tensor(stated, "special")
        self.data = _hooks(self._by_tensor(stated, "data"))
        self.unread = _hooks(self._by_tensor(stated, "unread"))
        self.accept = _hooks(self._by_tensor(stated, "accept"))
        self.unspecified = _hooks(self._by_tensor(stated, "unspecified"))
        self.unordered: dict[str, int] = self._by_tensor(stated, "unordered")
        self.zeroed = {name for name, is_so in self._by_tensor(stated, "zeroed").items() if is_so}
        self.scratch = {name for name, is_so in self._by_tensor(stated, "scratch").items() if is_so}
        self.exact = {k: v for k, v in self._by_tensor(stated, "exact").items() if v is not False}
        # For each output that has all the dims of `decided_per`, where they are.
        self.answer_axes: dict[str, tuple[int, ...]] = {}
        if stated.decided_per is not None:
            found = {name: t.axes_of(stated.decided_per) for name, t in self.outputs.items()}
            self.answer_axes = {name: axes for name, axes in found.items() if axes is not None}

    def _by_tensor(self, stated: OpKeywords, argument: str) -> dict[str, Any]:
        """One of Tensor's arguments, joined with the op's keyword of that name."""
        found = dict(getattr(stated, argument, None) or {})
        for name, tensor in (*stated.inputs.items(), *stated.outputs.items()):
            value = getattr(tensor, argument, None)
            if value is not None and found.setdefault(name, value) is not value:
                self.reject(f"the {argument} of {name} is given twice")
        return spelt_out(self.lists, found)

    def _read_rules(self, stated: OpKeywords) -> None:
        self.derived = _hooks(stated.derived or {})
        self.defaults = {
            name: Hook(value) if callable(value) else value
            for name, value in (stated.defaults or {}).items()
        }
        rules = [stated.where] if isinstance(stated.where, str) else stated.where
        lengths = {f"len({each.sizes}) <= {MOST_ITEMS}": None for each in self.lists.values()}
        self.where = [parse_expression(rule) for rule in (*lengths, *rules)]
        self.check = Hook(stated.check) if stated.check else None
        in_place = stated.in_place or {}
        self.in_place = Hook(in_place) if callable(in_place) else dict(in_place)
        self.invariants = [Hook(function) for function in stated.invariants]
        self.work = Hook(stated.work) if stated.work else None

    def _find_symbols(self) -> None:
        types = self.tensors.values()
        named = [symbol for t in types for dim in t.dims for symbol in dim.names]
        listed = [each.sizes for each in self.lists.values()]
        named += listed
        given = {*self.params, *self.derived, *self.dtypes}
        # Sizes that a case may choose. Those in `stars` stand for any number of axes.
        self.symbols = tuple(
            s for s in dict.fromkeys([*named, *self.defaults]) if s not in given and "." not in s
        )
        self.plain_sizes = {dim.text for t in types for dim in t.dims if dim.is_name}
        self.plain_sizes.update(listed)
        self.stars = {t.dims[t.star].text for t in types if t.star is not None}
        self.stars |= {s for s in self.symbols if isinstance(self.defaults.get(s), tuple)}
        self.stars |= {s for s in self.symbols if s in listed}
        facts = {f"{tensor}.{fact}" for tensor in self.tensors for fact in TENSOR_FACTS}
        # All that an expression may name.
        self.names = given | {*self.symbols} | facts

    def conditions(self) -> list[Expression]:
        return [*self.where, *(t.condition for t in self.tensors.values() if t.condition)]

    def hooks_with_offers(self) -> list[tuple[Hook, set[str]]]:
        """Each hook, with the names that it may ask for."""
        values = {*self.names, *self.inputs, "spec"}
        judging = (*self.accept.values(), *self.unspecified.values(), *self.invariants)
        groups = (
            ((*self.derived.values(), *self.defaults.values(), self.in_place), self.names),
            ((self.check, self.work), {*self.names, "spec"}),
            (self.data.values(), {*values, "rng", "shape"}),
            (self.unread.values(), values),
            (judging, {*values, "out", "expected", "roundoff"}),
        )
        return [
            (hook, offered) for hooks, offered in groups for hook in hooks if isinstance(hook, Hook)
        ]

    def _names_in_use(self) -> set[str]:
        """What the reference, the types, the rules and the hooks ask for."""
        readers: list[Expression | Hook] = [*self.conditions()]
        readers += [dim for declared in self.tensors.values() for dim in declared.dims]
        readers += [hook for hook, _ in self.hooks_with_offers()]
        return {*self.keywords, *(name for reader in readers for name in reader.names)}

    def reject(self, problem: str) -> NoReturn:
        raise DeclarationError(f"op {self.name}: {problem}") from None

    def arguments(self, tensors: Mapping[str, Any]) -> list[Any]:
        """The inputs, as a reference or a kernel takes them."""
        return self.grouped(self.stated.inputs, tensors)

    def grouped(self, names: Iterable[str], tensors: Mapping[str, Any]) -> list[Any]:
        """For each name of the signature: a tensor, None for an absent one, or a list."""
        return [grouped(self.lists, name, tensors) for name in names]

    def by_tensor(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `grouped`, without the absent tensors."""
        found: dict[str, Any] = {}
        for name, value in values.items():
            items = value if name in self.lists else [value]
            found.update(zip(members(self.lists, name), items or (), strict=False))
        return {name: value for name, value in found.items() if value is not None}

    @property
    def incoming_gradients(self) -> set[str]:
        """For a backward op, the inputs that are gradients of its forward's outputs."""
        if self.gradients_of:
            return set(self.gradients_of[1].incoming.values())
        return self.gradients.keys() & self.inputs.keys()

    def dtypes_by_tensor(self) -> Mapping[str, Sequence[str]]:
        """The dtypes that the op offers: of a tensor for each variable, or else of its first."""
        named = {tensor.dtype: name for name, tensor in reversed(self.tensors.items())}
        found = {named[each]: dtypes for each, dtypes in self.dtypes.items() if each in named}
        return found or {name: [each.dtype] for name, each in list(self.tensors.items())[:1]}

    def in_both_directions(self) -> tuple[list[str], list[str]]:
        """The names of its inputs and outputs, with those of its derived backward or forward."""
        inputs, outputs = self.names_in_other_direction
        own_inputs = [*self.stated.inputs, *self.inputs]
        return own_inputs + inputs, [*self.stated.outputs, *self.outputs, *outputs]

    def misspelling(self, expression: Expression) -> str:
        """What is wrong with a comparison such as F == 'half', which would never hold."""
        return self.misspelt_word(expression.words)

    def misspelt_word(self, words: Iterable[tuple[str, str]]) -> str:
        """A remark on the first pair of a name and a word that is never its value."""
        for name, word in words:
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

    def is_exact_in_float32(self, dtypes: Iterable[str]) -> bool:
        """Whether float64 would add nothing to the reference, on inputs of these dtypes."""
        return self.stated.copies and {"float64", "complex128"}.isdisjoint(dtypes)

    def derives(self, name: str) -> bool:
        """Whether the data that the op supplies for an input depends on its other inputs."""
        return name in self.data and not self.inputs.keys().isdisjoint(self.data[name].names)

    @property
    def has_many_forms(self) -> bool:
        """Whether a right output may differ from the reference's by more than rounding."""
        free = (self.open_outputs, self.unordered, self.unspecified, self.choices, self.answer_axes)
        return any(free)

    @property
    def always_in_place(self) -> set[str]:
        """The outputs that are in place whatever the parameters."""
        declared = self.in_place if isinstance(self.in_place, dict) else ()
        return {*(name for name in self.outputs if name in self.inputs), *declared}

    def aliases(self, scope: Mapping[str, Any]) -> dict[str, str]:
        """For each output that is in place, the input whose buffer it is."""
        declared = self.in_place(scope) if isinstance(self.in_place, Hook) else self.in_place
        return {name: name for name in self.outputs if name in self.inputs} | dict(declared)


def _texts(tensors: Mapping[str, Declared]) -> dict[str, str | TensorSpec]:
    return {name: t.type if isinstance(t, Tensor) else t for name, t in tensors.items()}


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
