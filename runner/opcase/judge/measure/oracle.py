"""Running the reference on one call's inputs, and on altered ones. Every run is seeded."""

import math
import random
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opcase.arrays.adapters.base import Arithmetic
from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import INTEGERS, PACKED, Array, name_of, widened
from opcase.errors import DeclarationError
from opcase.faults import IfValid
from opcase.judge.measure.disturbances import NOISE_PERIOD, noise

Tensors = dict[str, Array]
Reference = Callable[[Mapping[str, Any], Tensors, Arithmetic], Tensors]

# Wider than the error of a float32 exp near its overflow.
_EDGE_OF_OVERFLOW = 2.0**-12
# Two runs in float64 may add in different orders, and differ by this share of the largest value.
_REORDERING = 2.0**-36
_PLAIN = Arithmetic()


class Oracle:
    """The reference and one call's inputs. Runs on altered inputs give {} if it refuses them."""

    def __init__(
        self,
        reference: Reference,
        params: Mapping[str, Any],
        inputs: Mapping[str, Array],
        is_as_written: bool = False,
        is_exact_in_float32: bool = False,
    ) -> None:
        """`is_as_written` says that the reference also takes the inputs in their own dtypes."""
        self._reference, self.params, self.inputs = reference, params, inputs
        self._is_as_written, self._is_exact_in_float32 = is_as_written, is_exact_in_float32
        self.dtypes = {name: name_of(values.dtype) for name, values in inputs.items()}
        self.floats = [n for n, x in inputs.items() if x.size and name_of(x.dtype) not in INTEGERS]
        # What has been learnt from such runs, which all the kernels of a case share.
        self.learnt: dict[Any, Any] = {}

    def largest_of(self, names: list[str]) -> list[str]:
        """For a probe that takes runs for each input, which a model has hundreds of."""
        return sorted(names, key=lambda name: -self.inputs[name].size)[:8]

    def copies(self, *, single: bool = False) -> Tensors:
        return {name: widened(values, single=single) for name, values in self.inputs.items()}

    def run(
        self, inputs: Tensors, params: Mapping[str, Any] | None = None, how: Arithmetic = _PLAIN
    ) -> Tensors:
        with IfValid():
            outputs = self._reference(params or self.params, inputs, how)
            # A size that depends on the data may have changed, and then nothing can be compared.
            if all(x.shape == self.expected[name].shape for name, x in outputs.items()):
                return outputs
        return {}

    def run_traced(
        self, disturbance: Disturbance, params: Mapping[str, Any] | None = None
    ) -> Tensors:
        inputs = self.copies()
        with np.errstate(all="ignore"):
            inputs |= {name: disturbance.input(inputs[name]) for name in self.floats}
            how = Arithmetic(disturbance=disturbance, followed=disturbance.followed(self.dtypes))
            return self.run(inputs, params, how)

    def run_as_written(self, disturbance: Disturbance | None = None) -> Tensors:
        if not self._is_as_written:
            return {}
        inputs = {
            name: widened(values, single=True) if self.dtypes[name] in PACKED else values.copy()
            for name, values in self.inputs.items()
        }
        with np.errstate(all="ignore"):
            return self.run(inputs, how=Arithmetic(True, disturbance, list(inputs)))

    @cached_property
    def as_written(self) -> Tensors:
        """The reference in the call's own dtypes."""
        return self.run_as_written()

    def check_repeatable(self) -> None:
        """To be called on seeing a large change, which chance must not pass off as sensitivity."""
        if name := self._random_output:
            raise DeclarationError(
                f"the reference is random: two runs on the same inputs differ in {name}\n"
                "  if that is meant, declare random=True; a module with dropout may need .eval()"
            )

    @cached_property
    def _random_output(self) -> str:
        for name, again in self.run(self.copies()).items():
            first, second = as_wide(self.expected[name]), as_wide(again)
            room = _REORDERING * largest_finite(first)
            if not np.allclose(first, second, rtol=0, atol=room, equal_nan=True):
                return name
        return ""

    def jittered(
        self, step: float, seed: int, *, single: bool = False, only: str | None = None
    ) -> Tensors:
        """The inputs, with each float scaled by 1 + step·z for a standard normal z."""
        inputs, generator = self.copies(single=single), random.Random(seed)
        for name in [only] if only else self.floats:
            numbers: Array = inputs[name].reshape(-1).view(np.float32 if single else np.float64)
            factors = 1 + step * noise(generator, (min(numbers.size, NOISE_PERIOD),))
            with np.errstate(all="ignore"):
                for start in range(0, numbers.size, NOISE_PERIOD):
                    numbers[start : start + NOISE_PERIOD] *= factors[: numbers.size - start]
        return inputs

    def run_nearby(self, step: float, run: int) -> Tensors:
        """A run on jittered inputs. Runs 2k and 2k + 1 move them in opposite directions."""
        return self.run(self.jittered(-step if run % 2 else step, run // 2))

    @cached_property
    def expected(self) -> Tensors:
        if not self._is_exact_in_float32:
            return self._reference(self.params, self.copies(), _PLAIN)
        outputs = self._reference(self.params, self.copies(single=True), _PLAIN)
        return {name: widened(values) for name, values in outputs.items()}

    @cached_property
    def single(self) -> Tensors:
        """The reference in float32."""
        if self._is_exact_in_float32:
            return self.expected
        return self.run(self.copies(single=True))

    @cached_property
    def nearby_singles(self) -> list[Tensors]:
        """float32 runs on slightly larger and smaller inputs, for the edge of overflow."""
        runs = []
        for factor in (1 + _EDGE_OF_OVERFLOW, 1 - _EDGE_OF_OVERFLOW):
            inputs = self.copies(single=True)
            for name in self.floats:
                inputs[name] *= np.float32(factor)
            runs.append(self.run(inputs))
        return runs

    @cached_property
    def largest_input(self) -> float:
        """Among the floats, if there are any; 0 for an op without inputs."""
        names = self.floats or list(self.inputs)
        return max((largest_finite(self.inputs[name]) for name in names), default=0.0)

    @cached_property
    def elements(self) -> int:
        return sum(x.size for x in (*self.inputs.values(), *self.expected.values()))

    def distances(self, outputs: Tensors) -> Tensors:
        """How far each float output of another run is from the expected one, as a flat array."""
        return {
            name: np.abs(as_wide(values) - as_wide(self.expected[name])).reshape(-1)
            for name, values in outputs.items()
            if name_of(values.dtype) not in INTEGERS
        }


def as_wide(values: Array) -> Array:
    """As float64 or complex128, with no copy if they already are."""
    if values.dtype in (np.float64, np.complex128):
        return values
    wide = widened(values)
    return wide if wide.dtype.kind in "fc" else wide.astype(np.float64)


def largest_finite(values: Array, ceiling: float = math.inf) -> float:
    if values.dtype.kind not in "fiu" or values.itemsize < 4:
        values = widened(values)
    if values.dtype.kind != "c" and values.size:
        largest = max(abs(float(values.max())), abs(float(values.min())))
        if largest < ceiling:
            return largest
    sizes = np.abs(values)
    return float(sizes.max(initial=0, where=sizes < ceiling))
