"""What there is to compare, learnt from the reference: its results, and all that it changes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from opcase.arrays.adapters import framework_of
from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.dtypes import DTYPES, INTEGERS, NAMES
from opcase.arrays.neutral import Placed, checksum, dense_copy, dtype_name, same_bits, widened
from opcase.arrays.spec import TensorSpec
from opcase.errors import UsageError, user_traceback
from opcase.faults import IfValid, machine_fault
from opcase.pairs.example import Example
from opcase.pairs.sides import ARGUMENT, HELD, MEMORY, RESULT, Aftermath, Side
from opcase.pairs.structure import Place, in_words

_ONLY_THE_KERNELS = "an argument that only the kernel takes, and writes, goes in outputs=[...]"
_NO_TENSORS = "opcase compares tensors, or tuples, lists and dicts of them"


class Output(NamedTuple):
    """A tensor or a number that the reference returns, or leaves changed."""

    place: Place
    spec: TensorSpec
    # Those that a candidate may give it instead, where the reference does not cast back.
    other_dtypes: tuple[str, ...] = ()
    # The input that stood in its place before the call.
    source: str = ""
    is_number: bool = False


class Survey:
    """Runs the reference on the example. Raises UsageError if that gives nothing to compare."""

    def __init__(self, example: Example, reference: Side) -> None:
        self._example, self._reference, self._as_written = example, reference, True
        first = self._first_run()
        # The places of the arguments that it gives a setting, such as a string, or else removes.
        self.settings = first.settings
        # Whether it leaves something in its modules on which the next call's results depend.
        self.is_stateful = False
        values = first.values
        if first.has_changed_modules or any(place[0] == HELD for place in values):
            values = self._without_caches(first)
        if not values.keys() - first.numbers:
            found = "a number" if values else "nothing"
            raise UsageError(f"the reference returns {found} and changes no input; {_NO_TENSORS}")
        # Whether it puts new tensors in its modules, which their other attributes may describe.
        self.assigns_to_modules = any(p[0] == HELD and p in values for p in first.assigned)
        self.outputs = dict(self._outputs(values, first))
        self.digest = [(x.shape, int(checksum(x))) for x in values.values() if example.is_variant]

    def _first_run(self) -> "_Run":
        """PyTorch lacks some ops in 16 bits, and a reference need not run in those."""
        try:
            return _Run(self._example, self._reference, as_written=True)
        except Exception as error:
            if isinstance(error, UsageError) or machine_fault(error):
                raise
            with IfValid():
                self._as_written = False
                return _Run(self._example, self._reference, as_written=False)
            message = f"the reference raised {user_traceback(error)}"
            if isinstance(error, TypeError) and re.search("keyword|positional", message):
                message += f"\n  {_ONLY_THE_KERNELS}"
            raise UsageError(message) from error

    def _without_caches(self, first: "_Run") -> dict[Place, Placed]:
        """What the run gave, less its caches: held values that a second equal call leaves alone."""
        second: dict[Place, Placed] = {}
        with IfValid():
            second = _Run(self._example, self._reference, self._as_written, calls=2).values
        settled = {p for p, x in first.values.items() if p in second and _same(x, second[p])}
        self.is_stateful = any(p[0] == RESULT and p not in settled for p in first.values)

        def is_cache(place: Place) -> bool:
            if place[0] != HELD or self.is_stateful:
                return False
            is_settled = place in first.assigned and place in settled
            return place in first.numbers or (is_settled and not self._reference.is_lasting(place))

        return {place: values for place, values in first.values.items() if not is_cache(place)}

    def _outputs(self, values: Mapping[Place, Placed], run: "_Run") -> Iterator[tuple[str, Output]]:
        example, taken = self._example, set[str]()
        floats = [s.dtype for s in example.specs.values() if s.dtype not in INTEGERS]
        results = [place for place in values if place[0] == RESULT]
        for place, array in values.items():
            dtype, source = dtype_name(array), run.sources.get(place, "")
            if dtype not in NAMES:
                raise UsageError(f"the reference gives {dtype}, which cannot be compared")
            # It may well have cast up, or have been given wide inputs.
            others = tuple(dict.fromkeys(each for each in floats if _is_narrower_kin(each, dtype)))
            if place in run.numbers:  # a Python float says nothing of how it was computed
                dtype, others = max(others, key=lambda d: DTYPES[d].bits, default=dtype), ()
            elif source and place not in run.assigned:
                dtype, others = example.specs[source].dtype, ()
            elif not self._as_written:
                dtype = others[0] if others else dtype
            elif dtype in floats:
                others = ()
            spec, given = TensorSpec(tuple(array.shape), dtype), example.specs.get(source)
            if given and source not in taken and (place not in run.assigned or given == spec):
                name, spec, others = source, given, ()
            elif place[0] == RESULT:
                name = self._result_name(place, results)
            else:
                path = [example.labels[place[1]], *place[2:]] if place[0] == ARGUMENT else place[1:]
                name = example.names.fresh("_".join(map(str, [*path, "after"])))
            taken.add(name)
            yield name, Output(place, spec, others, source, place in run.numbers)

    def _result_name(self, place: Place, results: list[Place]) -> str:
        if len(place) > 1 and isinstance(place[-1], str):
            return self._example.names.fresh(place[-1])
        suffix = str(results.index(place)) if len(results) > 1 else ""
        return self._example.names.fresh(f"y{suffix}", f"result{suffix}")


class _Run:
    """What the last of some equal calls of the reference returns or changes."""

    def __init__(self, example: Example, reference: Side, as_written: bool, calls: int = 1) -> None:
        self._example, self._reference, self._calls = example, reference, calls
        # The input that stands in each place before the call.
        self.sources = {(ARGUMENT, *at): example.input_of(n) for at, n in example.places.items()}
        self.sources |= {(MEMORY, whole): whole for whole, _ in example.views.values()}
        self.sources |= {(HELD, name): name for name in reference.weights}
        # The places that get a new value, as against a write to the old one.
        self.assigned: set[Place] = set()
        self.numbers: set[Place] = set()
        self.settings: dict[Place, Any] = {}
        self.has_changed_modules = False
        # The places that are looked at, each with whether it is already known to count.
        self._watched: dict[Place, bool] = {}
        given = {n: dense_copy(x) if as_written else widened(x) for n, x in example.values.items()}
        dtypes = [spec.dtype for spec in example.specs.values()]
        how = Arithmetic(
            as_written, device=example.device, vets=example.is_variant, input_dtypes=dtypes
        )
        try:
            found = example.adapter.run_within_memory(self._compute, given, how)
        except TypeError as error:
            if not self._watched:
                raise
            raise UsageError(f"the reference returns {error}") from None
        arrays = {place: _as_array(found[str(at)]) for at, place in enumerate(self._watched)}
        self.values = {p: x for p, x in arrays.items() if self._watched[p] or self._differs(p, x)}

    def _compute(self, inputs: dict[str, Any]) -> dict[str, Any]:
        adapter, reference = self._example.adapter, self._reference
        inputs = self._example.with_own_integers(inputs)
        with reference.holding(inputs):
            for _ in range(self._calls - 1):
                reference.call_again({name: adapter.copy(x) for name, x in inputs.items()})
            left = reference.call_again(inputs)
        self.has_changed_modules = reference.had_changed
        self._watched = dict(self._to_watch(left))
        return {str(at): left.after[place] for at, place in enumerate(self._watched)}

    def _to_watch(self, left: Aftermath) -> Iterator[tuple[Place, bool]]:
        adapter, seen = self._example.adapter, set[str]()
        self.settings = {p: None for p in left.before if p[0] == ARGUMENT and p not in left.after}
        for place, value in left.after.items():
            old, source = left.before.get(place), self.sources.get(place, "")
            is_view = (
                place[0] == ARGUMENT and self._example.places.get(place[1:]) in self._example.views
            )
            if value is old:
                if source and source not in seen and not is_view:
                    seen.add(source)
                    yield place, place[0] != HELD and adapter.was_written(value)
            elif framework_of(value) or isinstance(value, int | float | complex):
                if not framework_of(value):
                    if type(old) is type(value) and old == value:
                        continue
                    self.numbers.add(place)
                self.assigned.add(place)
                yield place, True
            elif place[0] == RESULT:
                where = f" at {in_words(place[1:])}" if place[1:] else ""
                found = f"the reference returns {type(value).__name__}{where}"
                raise UsageError(f"{found}, but {_NO_TENSORS}")
            elif place[0] == ARGUMENT and isinstance(value, str | bytes):
                self.settings[place] = value

    def _differs(self, place: Place, after: Placed) -> bool:
        """JAX's arrays cannot change, though one without x64 comes back narrower."""
        before = self._example.values[self.sources[place]]
        if self._example.framework == "jax":
            return False
        if dtype_name(after) != dtype_name(before):
            before, after = widened(before), widened(after)
        return not _same(before, after)


def _as_array(value: Any) -> Placed:
    return value if framework_of(value) == "torch" else np.asarray(value)


def _same(first: Placed, second: Placed) -> bool:
    return first.shape == second.shape and same_bits(first, second)


def _is_narrower_kin(dtype: str, wide: str) -> bool:
    """Both real floats of 16 bits or more, or both complex."""
    narrow, other = DTYPES[dtype], DTYPES[wide]
    is_alike = wide not in INTEGERS and (narrow.part is narrow) == (other.part is other)
    return is_alike and 16 <= narrow.bits <= other.bits
