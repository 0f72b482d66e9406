"""An op and a kernel for two callables. The reference's own run says what the outputs are."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from opcase.errors import UsageError, user_traceback
from opcase.faults import machine_fault
from opcase.findings import failure
from opcase.ops.adapters import adapter_for, adapter_of, framework_of, frameworks_in_use
from opcase.ops.adapters.base import Arithmetic
from opcase.ops.dtypes import DTYPES, INTEGERS, NAMES, name_of, same_bits, widened
from opcase.ops.keywords import Tensor
from opcase.ops.op import Op
from opcase.ops.spec import TensorSpec
from opcase.ops.trees import Place, leaves
from opcase.workflows.agreement.example import Example, Weight, labels_of

_NO_TENSORS = "assert_agrees compares tensors, or tuples, lists and dicts of them"


class Output(NamedTuple):
    """One tensor that the reference returns."""

    place: Place
    spec: TensorSpec
    # Those that a candidate may give it instead, where the reference does not cast back.
    other_dtypes: tuple[str, ...] = ()


class Pair:
    """A candidate, its reference, and the example call."""

    def __init__(self, candidate: Any, reference: Any, arguments: tuple[Any, ...]) -> None:
        for role, given in (("candidate", candidate), ("reference", reference)):
            if not callable(given):
                raise UsageError(
                    f"the {role} is {type(given).__name__}, which cannot be called; "
                    "assert_agrees takes two callables, and then their inputs"
                )
        self.candidate, self.reference = _as_function(candidate), _as_function(reference)
        self.as_given = reference, candidate
        self.modules = (_module_of(reference), _module_of(candidate))
        own = labels_of(self.reference, len(arguments))
        self.candidate_labels = labels_of(self.candidate, len(arguments))
        plain = ["x"] if len(arguments) == 1 else [f"x{at}" for at in range(len(arguments))]
        choices = zip(own, self.candidate_labels, plain, strict=True)
        labels = [next(filter(None, names)) for names in choices]
        self.example = Example(arguments, labels, self._weights())
        self._reference = self._weighted(self.reference, 0)
        self._candidate = self._weighted(self.candidate, 1)
        self.outputs: dict[str, Output] = {}
        # The inputs that the reference changes, and those of them that it does not return.
        self.changed: list[str] = []
        self.updated: list[str] = []

    def _weights(self) -> list[Weight]:
        """A function cannot be given weights, so beside one a module's are constants."""
        if None in self.modules:
            return []
        from opcase.workflows.agreement.modules import shared_weights

        return shared_weights(*self.modules)

    def _weighted(self, function: Any, side: int) -> Callable[..., Any]:
        if self.modules[side] is None:
            return lambda weights, arguments, **keywords: function(*arguments, **keywords)
        from opcase.workflows.agreement.modules import with_weights

        names = {name: weight.names[side] for name, weight in self.example.weights.items()}
        return with_weights(self.modules[side], names)

    @contextmanager
    def leaving_the_modules(self) -> Iterator[None]:
        """The other callable may be a function that calls the module itself."""
        with ExitStack() as stack:
            for module in (module for module in self.modules if module is not None):
                from opcase.workflows.agreement.modules import left_as_it_was

                stack.enter_context(left_as_it_was(module, with_values=True))
            yield

    def find_outputs(self) -> None:
        """PyTorch lacks some ops in 16 bits, and a reference need not run in those."""
        try:
            self._read_outputs(as_written=True)
        except _Raised as narrow:
            try:
                self._read_outputs(as_written=False)
            except _Raised:
                raise UsageError(f"the reference raised {narrow}") from narrow.__cause__

    def _first_run(self, as_written: bool) -> dict[Place, Any]:
        """What the reference returns. Notes the inputs that it changes."""
        example = self.example
        given = {n: x.copy() if as_written else widened(x) for n, x in example.values.items()}
        before, places = {name: x.copy() for name, x in given.items()}, dict[str, Place]()
        returned_inputs: set[str] = set()

        def compute(tensors: dict[str, Any]) -> dict[str, Any]:
            try:
                results = _present(self._call_reference(tensors))
            except Exception as error:
                if machine_fault(error):
                    raise
                raise _Raised(user_traceback(error)) from error
            for place, value in results.items():
                if framework_of(value) is None:
                    where = f" at {_path(place)}" if place else ""
                    found = f"the reference returns {type(value).__name__}{where}"
                    raise UsageError(f"{found}, but {_NO_TENSORS}")
                places[str(place)] = place
                returned_inputs.update(name for name in tensors if tensors[name] is value)
            return {str(place): value for place, value in results.items()} | tensors

        dtypes = [spec.dtype for spec in example.specs.values()]
        how = Arithmetic(as_written, device=example.device, dtypes=dtypes)
        try:
            found = example.adapter.run(compute, given, how)
        except TypeError as error:
            raise UsageError(f"the reference returns {error}") from None
        # JAX's arrays cannot change, though one without x64 comes back narrower.
        after = {n: found[n] for n in before if found[n].dtype == before[n].dtype}
        self.changed = [name for name in after if not same_bits(before[name], after[name])]
        self.updated = [name for name in self.changed if name not in returned_inputs]
        return {place: found[key] for key, place in places.items()}

    def _read_outputs(self, as_written: bool) -> None:
        results = self._first_run(as_written)
        if not results and not self.updated:
            raise UsageError(f"the reference returns nothing and changes no input; {_NO_TENSORS}")
        floats = [s.dtype for s in self.example.specs.values() if s.dtype not in INTEGERS]
        floats = list(dict.fromkeys(floats))
        for number, (place, value) in enumerate(results.items()):
            array = adapter_of(value).to_host(value)
            dtype = name_of(array.dtype)
            if dtype not in NAMES:
                raise UsageError(f"the reference returns {dtype}, which cannot be compared")
            # It may well have cast up, or have been given wide inputs.
            alike = [other for other in floats if _is_narrower_kin(other, dtype)]
            others = tuple(alike) if dtype not in floats or not as_written else ()
            if others and not as_written:
                dtype = others[0]
            name = self._output_name(place, number, len(results))
            self.outputs[name] = Output(place, TensorSpec(array.shape, dtype), others)

    def _output_name(self, place: Place, number: int, count: int) -> str:
        if place and isinstance(place[-1], str):
            return self.example.names.fresh(place[-1])
        suffix = str(number) if count > 1 else ""
        return self.example.names.fresh(f"y{suffix}", f"result{suffix}")

    def _call_reference(self, tensors: Mapping[str, Any]) -> Any:
        """Integers keep their own types, since wrapping may be a part of what it does."""
        example = self.example
        narrow = {
            name: example.adapter.cast(tensors[name], spec.dtype)
            for name, spec in example.specs.items()
            if spec.dtype in INTEGERS and example.adapter.dtype_of(tensors[name]) != spec.dtype
            if example.framework != "jax"
        }
        return example.call(self._reference, {**tensors, **narrow})

    def op(self, name: str, compared: list[str], **keywords: Any) -> Op:
        """`compared` are the updated inputs that count as outputs."""
        example = self.example

        def reference(*arrays: Any) -> tuple[Any, ...]:
            tensors = dict(zip(example.tensors, arrays, strict=True))
            results = _present(self._call_reference(tensors))
            returned = (results[output.place] for output in self.outputs.values())
            return *returned, *(tensors[name] for name in compared)

        outputs: dict[str, Any] = {n: _type(output.spec) for n, output in self.outputs.items()}
        for each in compared:
            # Beside what it returns, a reference may use an input as scratch, or keep statistics.
            untouched = _if_untouched(each) if self.outputs else None
            outputs[each] = Tensor(_type(example.specs[each]), unspecified=untouched)
        inputs = {name: _type(spec) for name, spec in example.specs.items()}
        framework = example.framework
        op = Op(
            reference, name=name, inputs=inputs, outputs=outputs, framework=framework, **keywords
        )
        op.is_as_written = True
        return op

    def kernel_function(self, compared: list[str]) -> Callable[..., Any]:
        example = self.example

        def candidate(*arrays: Any, **config: Any) -> tuple[Any, ...]:
            tensors = dict(zip(example.tensors, arrays, strict=True))
            returned = example.call(lambda *given: self._candidate(*given, **config), tensors)
            return *self._matched(returned), *(tensors[name] for name in compared)

        return candidate

    def _matched(self, returned: Any) -> list[Any]:
        """The candidate's results, in the reference's order. Only their nesting may differ."""
        results, places = _present(returned), [output.place for output in self.outputs.values()]
        if not places:  # all that matters is what it does to its inputs
            return []
        if len(results) != len(places):
            counts = f"{len(results)} values, and the reference {len(places)}"
            raise failure("shape", f"the candidate returned {counts}")
        values = [results[p] for p in places] if results.keys() == set(places) else results.values()
        if self.example.framework == "numpy":  # a JAX function takes NumPy's arrays too
            return [adapter_of(x).to_host(x) if framework_of(x) == "jax" else x for x in values]
        return list(values)


class _Raised(Exception):
    """What the reference raised, in words."""


def _as_function(given: Any) -> Any:
    for framework in frameworks_in_use():
        given = adapter_for(framework).as_function(given)
    return given


def _module_of(given: Any) -> Any:
    if "torch" not in sys.modules:
        return None
    from opcase.workflows.agreement.modules import module_of

    return module_of(given)


def _present(returned: Any) -> dict[Place, Any]:
    return {place: value for place, value in leaves(returned).items() if value is not None}


def _path(place: Place) -> str:
    return "".join(f"[{key!r}]" for key in place)


def _type(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def _is_narrower_kin(dtype: str, wide: str) -> bool:
    """Both real floats of 16 bits or more, or both complex."""
    narrow, other = DTYPES[dtype], DTYPES[wide]
    is_alike = wide not in INTEGERS and (narrow.part is narrow) == (other.part is other)
    return is_alike and 16 <= narrow.bits <= other.bits


def _if_untouched(name: str) -> Callable[..., Any]:
    """A hook that asks for an input by its name."""

    def is_untouched(**scope: Any) -> bool:
        return bool(np.array_equal(scope[name], scope["out"][name], equal_nan=True))

    kind = inspect.Parameter
    asked = [kind(each, kind.KEYWORD_ONLY) for each in (name, "out")]
    vars(is_untouched)["__signature__"] = inspect.Signature(asked)
    return is_untouched
