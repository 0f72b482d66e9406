"""Running the reference on one call's inputs, and on altered ones. Every run is seeded."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.adapters.limits import UNKNOWN
from opcase.arrays.disturbance import Disturbance, Kind, Notes
from opcase.arrays.dtypes import DTYPES, INTEGERS, PACKED, Array
from opcase.arrays.neutral import Placed, as_floats, largest_finite, namespace, to_host
from opcase.errors import DeclarationError
from opcase.faults import IfValid
from opcase.judge.measure.noise_table import shake

# Arrays by name, which lie where the reference runs.
Arrays = dict[str, Placed]
Reference = Callable[[Mapping[str, Any], Arrays, Arithmetic], Arrays]
Measurement = TypeVar("Measurement", bound=Callable[..., Any])


class Oracle:
    """The reference and one call's inputs. Runs on altered inputs give {} if it refuses them."""

    def __init__(
        self,
        reference: Reference,
        params: Mapping[str, Any],
        inputs: Mapping[str, Placed],
        place: Callable[[Placed], Placed],
        is_as_written: bool = False,
        is_exact_in_float32: bool = False,
    ) -> None:
        """`is_as_written` says that the reference also takes the inputs in their own dtypes."""
        self._reference, self.params, self.inputs, self.place = reference, params, inputs, place
        self.is_as_written, self._is_exact_in_float32 = is_as_written, is_exact_in_float32
        self.dtypes = {name: neutral.dtype_name(values) for name, values in inputs.items()}
        self.sizes = {name: neutral.size(values) for name, values in inputs.items()}
        self.floats = [n for n, x in self.sizes.items() if x and self.dtypes[n] not in INTEGERS]
        # The floats of 16 bits or fewer.
        self.narrow_inputs = frozenset(
            name for name in self.floats if DTYPES[self.dtypes[name]].part.bits <= 16
        )
        # Those whose steps a narrow kernel rounds: the same, or all if there are none.
        self.rounded_inputs = self.narrow_inputs or frozenset(inputs)
        self.notes = Notes()
        # As the settings were at the first run, which no kernel can have changed yet.
        self.reduced_products: dict[Kind, str] = {}
        # What has been learnt from such runs, which all the kernels of a case share.
        self.learnt: dict[Any, Any] = {}

    @cached_property
    def placed_inputs(self) -> Arrays:
        return {name: self.place(values) for name, values in self.inputs.items()}

    def copies(self, *, single: bool = False) -> Arrays:
        return {name: neutral.widened(x, single=single) for name, x in self.placed_inputs.items()}

    def jittered(
        self, step: float, seed: int, *, single: bool = False, only: Collection[str] | None = None
    ) -> Arrays:
        """The inputs, with each float scaled by 1 + step·z for a standard normal z."""
        inputs, generator = self.copies(single=single), random.Random(seed)
        with np.errstate(all="ignore"):
            for name in self.floats:
                if only is None or name in only:
                    shake(generator, inputs[name], step)
        return inputs

    @cached_property
    def exact(self) -> Arrays:
        """The reference's outputs in float64."""
        outputs = self._first_run()
        if UNKNOWN in self.notes.asked_limits.values() and self.is_as_written:
            with IfValid():
                self._reference(self.params, self._own_copies(), Arithmetic(True, notes=self.notes))
            outputs = self._first_run()
        self.reduced_products = self.notes.reduced_products
        return outputs

    def _first_run(self) -> Arrays:
        inputs = self.copies(single=self._is_exact_in_float32)
        outputs = self._reference(self.params, inputs, Arithmetic(notes=self.notes))
        if self._is_exact_in_float32:
            return {name: neutral.widened(values) for name, values in outputs.items()}
        return outputs

    @cached_property
    def in_float32(self) -> Arrays:
        return self.exact if self._is_exact_in_float32 else self.run(self.copies(single=True))

    @cached_property
    def in_own_dtypes(self) -> Arrays:
        return self.run_as_written()

    @cached_property
    def expected(self) -> dict[str, Array]:
        """`exact`, on the host."""
        return on_host(self.exact)

    @cached_property
    def single(self) -> dict[str, Array]:
        """`in_float32`, on the host."""
        return on_host(self.in_float32)

    def run(self, inputs: Arrays, params: Mapping[str, Any] | None = None, **how: Any) -> Arrays:
        """The keywords are those of `Arithmetic`."""
        exact = self.exact
        with IfValid(), np.errstate(all="ignore"):
            inputs = {n: self.place(x) if neutral.is_on_host(x) else x for n, x in inputs.items()}
            arithmetic = Arithmetic(notes=self.notes, **how)
            outputs = self._reference(params or self.params, inputs, arithmetic)
            # A size that depends on the data may have changed, and then nothing can be compared.
            if all(x.shape == exact[name].shape for name, x in outputs.items()):
                return outputs
        return {}

    def written_inputs(self) -> set[str]:
        """Those that the reference changes."""
        before, after = self.copies(), self.copies()
        self.run(after)
        return {name for name in before if not neutral.same_bits(before[name], after[name])}

    def gradients(self, inputs: Sequence[str], outputs: Sequence[str]) -> Arrays:
        """Of some random sum of these outputs, in float32. {} if the reference has none."""
        how = Arithmetic(differentiate=(inputs, outputs))
        with IfValid():
            return self._reference(self.params, self.copies(single=True), how)
        return {}

    def run_nearby(self, step: float, run: int) -> Arrays:
        """A run on jittered inputs. Runs 2k and 2k + 1 move them in opposite directions."""
        return self.run(self.jittered(-step if run % 2 else step, run // 2))

    def run_as_written(self, disturbance: Disturbance | None = None) -> Arrays:
        if not self.is_as_written:
            return {}
        inputs, narrow = self._own_copies(), self.narrow_inputs
        return self.run(inputs, as_written=True, disturbance=disturbance, narrow_inputs=narrow)

    def _own_copies(self) -> Arrays:
        return {
            name: neutral.widened(values, single=True)
            if self.dtypes[name] in PACKED
            else neutral.dense_copy(values)
            for name, values in self.placed_inputs.items()
        }

    def differences(self, outputs: Arrays) -> Arrays:
        """Each float output of another run less the exact one, as a flat array."""
        with np.errstate(all="ignore"):
            return {
                name: as_floats(values).reshape(-1) - as_floats(self.exact[name]).reshape(-1)
                for name, values in outputs.items()
                if neutral.dtype_name(values) not in INTEGERS
            }

    def distances(self, outputs: Arrays) -> Arrays:
        """The sizes of those differences; 0 where either value is not finite."""
        return {
            name: neutral.finite_or_zero(namespace(values).abs(values))
            for name, values in self.differences(outputs).items()
        }

    def check_repeatable(self) -> None:
        """Raise if two runs of the reference on the same inputs differ.

        Call this when a slight change moves an output far. A random reference looks that steep,
        which would widen the bound.
        """
        if name := self._random_output:
            raise DeclarationError(
                f"the reference is random: two runs on the same inputs differ in {name}\n"
                "  if that is meant, declare random=True; a module with dropout may need .eval()"
            )

    @property
    def is_repeatable(self) -> bool:
        return not self._random_output

    @cached_property
    def _random_output(self) -> str:
        for name, again in self.run(self.copies()).items():
            if not neutral.agree_in_float64(self.exact[name], again):
                return name
        return ""

    @cached_property
    def largest_input(self) -> float:
        """Among the floats, if there are any; 0 for an op without inputs."""
        names = self.floats or list(self.inputs)
        return max((largest_finite(self.placed_inputs[name]) for name in names), default=0.0)

    @cached_property
    def elements(self) -> int:
        return sum(map(neutral.size, (*self.inputs.values(), *self.exact.values())))


def on_host(arrays: Arrays) -> dict[str, Array]:
    return {name: to_host(values) for name, values in arrays.items()}


def remembered(measure: Measurement) -> Measurement:
    """Keeps a function's answers with the oracle that is its first argument."""

    @wraps(measure)
    def recall(oracle: Oracle, *arguments: Any) -> Any:
        key = (measure, *arguments)
        if key not in oracle.learnt:
            with np.errstate(all="ignore"):
                oracle.learnt[key] = measure(oracle, *arguments)
        return oracle.learnt[key]

    return cast(Measurement, recall)
