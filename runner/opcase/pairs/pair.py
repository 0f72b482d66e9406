"""Two callables and their example, as two functions from named inputs to named outputs."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opcase.arrays.adapters import adapter_for, adapter_of, framework_of, frameworks_in_use
from opcase.arrays.dtypes import narrowed
from opcase.arrays.neutral import dtype_name, same_bits
from opcase.arrays.spec import TensorSpec
from opcase.call.buffer import poison_values
from opcase.errors import UsageError
from opcase.faults import machine_fault
from opcase.findings import failure
from opcase.ops.op import Op
from opcase.ops.params import Param
from opcase.pairs.arguments import Arguments, Written
from opcase.pairs.example import Example, device_of, framework_among
from opcase.pairs.outputs import Output, Survey
from opcase.pairs.results import ELSEWHERE, by_structure, in_order, with_results, workspaces_among
from opcase.pairs.sides import ARGUMENT, HELD, RESULT, Aftermath, Side
from opcase.pairs.structure import Place, in_words, leaves

if TYPE_CHECKING:
    from opcase.pairs.holdings import Holdings

# The kind of a failure that only says that the pair has learnt better, and is to be tried again.
MISPLACED = "misplaced"


class Pair:
    """The inputs are the arguments' tensors, and then those that the reference holds."""

    def __init__(
        self,
        candidate: Any,
        reference: Any,
        arguments: Arguments,
        *,
        is_variant: bool = False,
        results_only: bool = False,
    ) -> None:
        """`is_variant` says that opcase has chosen the arguments, which may then be invalid.

        With `results_only` the candidate keeps its own weights, and owes no change to any state.
        """
        for role, given in (("candidate", candidate), ("reference", reference)):
            if not callable(given):
                raise UsageError(
                    f"the {role} is {type(given).__name__}, which cannot be called; "
                    "give the function that computes it, and then its inputs"
                )
        self.as_given = candidate, reference
        functions = [_as_function(each) for each in self.as_given]
        self.candidate_labels = arguments.labels(functions[0], is_candidate=True)
        own = arguments.labels(functions[1], is_candidate=False)
        plain = ["x"] if len(own) == 1 else [f"x{at}" for at in range(len(own))]
        choices = zip(own, self.candidate_labels, plain, strict=True)
        labels = [next(filter(None, names)) for names in choices]
        values = leaves(arguments.values).values()
        framework = framework_among(values)
        holdings = [_holdings(each, values, framework) for each in functions]
        if framework is None and not (holdings[1] and holdings[1].tensors):
            raise UsageError(
                "no input is a tensor of NumPy, PyTorch or JAX; give them after the reference"
            )
        self.example = Example(arguments, labels, framework or "torch")
        self.example.is_variant = is_variant
        self.candidate_side, self.reference_side = (
            Side(function, self.example, held)
            for function, held in zip(functions, holdings, strict=True)
        )
        # For each of the reference's tensors that the candidate has too, its name there.
        self.shared: dict[str, str] = {}
        if holdings[0] and holdings[1]:
            self._add_weights(holdings[1], holdings[0], shares=not results_only)
        self.reference_side.starts_afresh = True
        self.reference_side.take_snapshot()
        self._survey = Survey(self.example, self.reference_side)
        found = self._survey.outputs
        results = {name: each for name, each in found.items() if each.place[0] == RESULT}
        self.outputs = self._comparable(results if results_only and results else found)
        # By the keyword under which `candidate` takes each.
        self.written = self._with_buffers(arguments.written, list(results))
        # The candidate's results that the reference has nothing like.
        self.extra_results: dict[str, None] = {}
        # Whether it has left a result in an argument, where the reference returns it.
        self.has_results_in_place = False
        # The inputs that the reference changes, and those that the candidate may change at will.
        self.changed = {each.source for each in self._survey.outputs.values() if each.source}
        self._clobbered: list[str] = []
        self._give_weights_to_candidate()

    def _add_weights(self, ours: "Holdings", theirs: "Holdings", shares: bool) -> None:
        from opcase.pairs.weights import shared_tensors

        example, side = self.example, self.reference_side
        self.shared = shared_tensors(ours, theirs) if shares else {}
        if not example.shown:
            example.device = device_of((theirs.tensors or ours.tensors).values())
        is_module = hasattr(side.function, "named_parameters")
        for own, tensor in ours.tensors.items():
            # The candidate's counts, since the reference may be kept wider or on another device.
            given = theirs.held[self.shared[own]].value if own in self.shared else tensor
            if device_of([given]) == example.device and (
                is_module or given.device == tensor.device
            ):
                name = example.names.fresh(own)
                example.add_input(name, given)
                side.weights[name], side.common_names[own] = own, name
        numbers = ours.held.keys() - ours.tensors.keys() if shares else set()
        for name in sorted(numbers & theirs.held.keys() - theirs.tensors.keys()):
            if ours.held[name].value == theirs.held[name].value:
                side.common_names[name] = self.candidate_side.common_names[name] = f".{name}"

    def _comparable(self, outputs: Mapping[str, Output]) -> dict[str, Output]:
        """State that the candidate does not have in the reference's form cannot be compared."""
        weights = self.reference_side.weights
        self.uncompared = [
            each.source
            for each in outputs.values()
            if each.source in weights and weights[each.source] not in self.shared
        ]
        return {name: each for name, each in outputs.items() if each.source not in self.uncompared}

    def _with_buffers(self, written: Sequence[Written], results: list[str]) -> dict[str, Written]:
        """A result that is written into an argument has that argument's dtype and strides."""
        if written and not self.example.adapter.has_views:
            raise UsageError(
                f"{self.example.framework}'s arrays cannot be written, as outputs asks"
            )
        found = {}
        for each in with_results(written, [self.outputs[name].spec for name in results]):
            if each.result is None:
                found[self.example.names.fresh(each.label, "buffer")] = each
                continue
            name = results[each.result]
            spec = each.spec or self.outputs[name].spec
            if self.example.is_variant:
                spec = TensorSpec(self.outputs[name].spec.shape, spec.dtype)
            self.outputs[name] = self.outputs[name]._replace(spec=spec, other_dtypes=())
            found[name] = each._replace(spec=spec)
        return found

    def with_values(self, values: tuple[Any, ...], *, is_variant: bool = False) -> "Pair":
        """The same callables around other arguments."""
        arguments = replace(self.example.given, values=values, written=(*self.written.values(),))
        return Pair(*self.as_given, arguments, is_variant=is_variant)

    def op(self, **keywords: Any) -> Op:
        """The reference as an op, which is made for the example's very tensors."""
        return Op(
            self.reference,
            [Param(name, type(x), x) for name, (_, x) in self.example.settings.items()],
            name="reference",
            inputs=self.example.specs,
            outputs={name: output.spec for name, output in self.outputs.items()},
            framework=self.example.framework,
            **keywords,
        )

    def _give_weights_to_candidate(self) -> None:
        """Makes shared weights inputs of the candidate too. It keeps whatever may be a cache."""
        ours, theirs = self.reference_side, self.candidate_side
        for name, own in ours.weights.items():
            if own in self.shared and (name in self.changed or ours.is_lasting((HELD, name))):
                theirs.weights[name], theirs.common_names[self.shared[own]] = self.shared[own], name
        theirs.starts_afresh = self._survey.is_stateful or self._survey.assigns_to_modules
        theirs.take_snapshot()

    def let_clobber(self, names: Collection[str]) -> None:
        """The candidate may leave anything in these inputs, whatever the reference does."""
        self._clobbered = list(names)
        self.outputs = {n: each for n, each in self.outputs.items() if each.source not in names}
        self.candidate_side.starts_afresh |= not self.weights.keys().isdisjoint(names)
        if not self.outputs:
            raise UsageError(
                "clobbers names all that the reference changes, and it returns nothing"
            )

    @property
    def digest(self) -> object:
        """For a variant: the same for two of them only if the reference's results are."""
        return self._survey.digest

    @property
    def weights(self) -> Mapping[str, str]:
        """The inputs that are no arguments, each with the reference's name for it."""
        return self.reference_side.weights

    def is_trained(self, weight: str) -> bool:
        """Whether one of those is a parameter with several values, as a gain is."""
        assert self.reference_side.holdings
        return self.reference_side.holdings.held[self.weights[weight]].is_trained

    def candidate_has_own_tensors(self) -> bool:
        """Whether it has, or has made by now, floats that may be its weights in another form."""
        now = _holdings(self.candidate_side.function, leaves(self.example.arguments).values(), None)
        own = (x for n, x in (now.tensors if now else {}).items() if n not in self.shared.values())
        return any(tensor.is_floating_point() or tensor.numel() > 1 for tensor in own)

    @contextmanager
    def leaving_the_modules(self) -> Iterator[None]:
        """The candidate's caches last until this ends."""
        try:
            yield
        finally:
            try:
                self.candidate_side.restore()
            except RuntimeError as error:  # the failure that has lost the device says more
                if machine_fault(error) != "device":
                    raise

    def reference(self, *arrays: Any, **settings: Any) -> tuple[Any, ...]:
        """The outputs, in order, for the inputs in order. A setting left out is the example's."""
        inputs = self.example.with_own_integers(dict(zip(self.example.specs, arrays, strict=True)))
        after = self.reference_side.call(inputs | settings).after
        return tuple(after[output.place] for output in self.outputs.values())

    def candidate(self, *arrays: Any, **keywords: Any) -> tuple[Any, ...]:
        """The same for the candidate. Raises Failure if it leaves another structure."""
        inputs = dict(zip(self.example.specs, arrays, strict=True))
        settings = {name: keywords.pop(name) for name in keywords.keys() & self.example.settings}
        buffers = [(each, self._buffer(name, keywords)) for name, each in self.written.items()]
        by_key = {each.key: buffer for each, buffer in buffers}
        left = self.candidate_side.call(inputs | settings, by_key, **keywords)
        left.after.update(self._results(left.after, buffers))
        self._check_state(left)
        return tuple(self.as_tensor(each, left.after[each.place]) for each in self.outputs.values())

    def _buffer(self, name: str, keywords: dict[str, Any]) -> Any:
        """The argument that the candidate writes. A saved plugin passes none, so one is made."""
        if name in keywords:
            return keywords.pop(name)
        spec = self.written[name].spec
        assert spec
        return self.example.as_given(np.broadcast_to(poison_values(spec, False), spec.shape))

    def _results(
        self, after: Mapping[Place, Any], buffers: Sequence[tuple[Written, Any]]
    ) -> dict[Place, Any]:
        """The candidate's value for each place in which the reference returns one."""
        wanted = [each for each in self.outputs.values() if each.place[0] == RESULT]
        # Where the reference returns nothing, all that matters is what becomes of the inputs.
        if not wanted:
            return {}
        returned = {place[1:]: value for place, value in after.items() if place[0] == RESULT}
        specs = [each.spec for each in wanted]
        if buffers and (found := workspaces_among(returned, specs, buffers)):
            self._take_as_workspaces(found)
            raise failure("shape", "an argument in outputs is a workspace", kind=MISPLACED)
        if buffers or (self._clobbered and len(returned) < len(wanted)):
            self.has_results_in_place = True
            places = {name: (ARGUMENT, *at) for at, name in self.example.places.items()}
            clobbered = [after[places[name]] for name in self._clobbered if name in places]
            paired = in_order(returned, specs, buffers, clobbered)
        else:
            paired = by_structure(
                returned, [each.place[1:] for each in wanted], "the candidate", ELSEWHERE
            )
        self.extra_results |= {f"result{in_words(place)}": None for place in paired.extra}
        return {each.place: value for each, value in zip(wanted, paired.values, strict=True)}

    def _take_as_workspaces(self, found: Collection[Written]) -> None:
        for name in [name for name, each in self.written.items() if each in found]:
            each, self.outputs[name] = self.written.pop(name), self._survey.outputs[name]
            self.written[self.example.names.fresh(each.label, "buffer")] = each._replace(
                result=None
            )

    def _check_state(self, left: Aftermath) -> None:
        """Beside the outputs, the candidate may add to its arguments, and not replace any part."""
        outputs = {output.place for output in self.outputs.values()}
        for place in outputs:
            if left.after.get(place) is None:
                detail = f"the reference sets {self._in_words(place)}, and the candidate does not"
                raise failure("shape", detail)
        wanted = left.before | self._survey.settings
        for place in wanted.keys() - outputs:
            name = place[1] if place[0] == HELD else self.example.places.get(place[1:], "")
            is_free = self.example.input_of(name) in self._clobbered or name.startswith(".")
            if not (is_free or _is_same(left.after.get(place), wanted[place])):
                where = self._in_words(place)
                raise failure("memory", f"the candidate leaves {where} unlike the reference")

    def _in_words(self, place: Place) -> str:
        if place[0] == ARGUMENT:
            return self.example.labels[place[1]] + in_words(place[2:])
        return self.weights.get(place[1]) or place[1].lstrip(".")

    def as_tensor(self, output: Output, value: Any) -> Any:
        example = self.example
        if output.is_number and isinstance(value, int | float | complex | np.generic):
            number = narrowed(np.asarray(value), output.spec.dtype)
            is_same_kind = number == value or number.dtype.kind not in "iub"
            return example.adapter.from_host(number, example.device) if is_same_kind else value
        if example.framework == "numpy" and framework_of(value) == "jax":
            return adapter_of(value).to_host(value)  # a JAX function takes NumPy's arrays too
        return value


def _is_same(got: Any, wanted: Any) -> bool:
    if got is wanted:
        return True
    if framework_of(got) and framework_of(wanted):
        if framework_of(got) == "jax":  # it may be traced, and then has no values
            return bool(got.shape == wanted.shape)
        first, second = (adapter_of(each).kept(each) for each in (got, wanted))
        is_alike = (dtype_name(first), first.shape) == (dtype_name(second), second.shape)
        return is_alike and same_bits(first, second)
    return type(got) is type(wanted) and bool(got == wanted)


def _as_function(given: Any) -> Any:
    for framework in frameworks_in_use():
        given = adapter_for(framework).as_function(given)
    return given


def _holdings(
    function: Any, arguments: Collection[Any], framework: str | None
) -> "Holdings | None":
    if framework not in ("torch", None) or "torch" not in sys.modules:
        return None
    from opcase.pairs.holdings import Holdings

    return Holdings(function, arguments)
