"""What running the reference teaches about one call. Each fact is computed once, on demand."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opcase.ops.dtypes import INTEGERS, Array, name_of, widened

Reference = Callable[[Mapping[str, Any], dict[str, Array]], dict[str, Array]]

MOST_RUNS = 16
LEAST_FAN_IN = 16.0
_NUDGE = 2.0**-40
# A slope above this many times the data's size is a jump, as in floor.
_JUMP = 2.0**24
_NOISE_PERIOD = 1_000_003
_ROUNDING_RUNS, _JITTER = 6, 2.0**-4


class Oracle:
    def __init__(
        self, reference: Reference, params: Mapping[str, Any], inputs: Mapping[str, Array]
    ) -> None:
        self._reference, self._params, self.inputs = reference, params, inputs
        self._floats = [n for n, x in inputs.items() if x.size and name_of(x.dtype) not in INTEGERS]
        self._slopes: dict[str, Array] = {}
        self._runs = 0

    def _copies(self, *, single: bool = False) -> dict[str, Array]:
        return {name: widened(values, single=single) for name, values in self.inputs.items()}

    def _try(
        self, inputs: dict[str, Array], params: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """A run on altered inputs, which the reference is free to refuse."""
        try:
            return self._reference(params or self._params, inputs)
        except Exception:
            return {}

    @cached_property
    def expected(self) -> dict[str, Array]:
        return self._reference(self._params, self._copies())

    @cached_property
    def single(self) -> dict[str, Array]:
        """The reference in float32; empty if it cannot run so."""
        return self._try(self._copies(single=True))

    @cached_property
    def nearby_singles(self) -> list[dict[str, Array]]:
        """float32 runs on slightly larger and smaller inputs, for the edge of overflow."""
        runs = []
        for factor in (1 + 2.0**-12, 1 - 2.0**-12):
            inputs = self._copies(single=True)
            for name in self._floats:
                inputs[name] *= np.float32(factor)
            runs.append(self._try(inputs))
        return runs

    @cached_property
    def other_roundings(self) -> list[dict[str, Array]]:
        """The errors of float32 runs on inputs that differ by a few percent."""
        errors = []
        for run in range(_ROUNDING_RUNS):
            inputs = self._jittered(_JITTER, run, single=True)
            wide = self._try({name: widened(values) for name, values in inputs.items()})
            single = self._try(inputs) if wide else {}
            errors.append({n: self._rescaled_error(n, x, wide[n]) for n, x in single.items()})
        return errors

    def _rescaled_error(self, name: str, single: Array, wide: Array) -> Array:
        """Where the other inputs give a larger result, its error is scaled back."""
        if wide.dtype.kind not in "fc":
            return np.zeros(wide.shape)
        return np.asarray(np.abs(single - wide) * np.fmin(np.abs(self.expected[name] / wide), 1))

    def either_side(self, step: float, pairs: int) -> Iterator[dict[str, Array]]:
        """Runs on inputs that are moved at random by about `step`, and as far the other way."""
        for seed, sign in itertools.product(range(pairs), (1, -1)):
            yield self._try(self._jittered(sign * step, seed))

    def _jittered(self, step: float, seed: int, *, single: bool = False) -> dict[str, Array]:
        inputs, noise = self._copies(single=single), np.random.Generator(np.random.PCG64(seed))
        for name in self._floats:
            inputs[name] *= 1 + step * noise.standard_normal(inputs[name].shape)
        return inputs

    @cached_property
    def largest_input(self) -> float:
        names = self._floats or list(self.inputs)
        return max((largest_finite(self.inputs[name]) for name in names), default=math.inf)

    def sensitivity(self, name: str, runs: int) -> Array | None:
        """For each element, how far it moves when the inputs move by their own size."""
        with np.errstate(all="ignore"):
            while self._runs < runs:
                self._perturb()
        return self._slopes.get(name)

    def _perturb(self) -> None:
        inputs, params = self._copies(), dict(self._params)
        noise = np.random.Generator(np.random.PCG64(self._runs))
        for name in self._floats:
            numbers = inputs[name].reshape(-1).view(np.float64)
            factors = 1 + _NUDGE * noise.standard_normal(min(numbers.size, _NOISE_PERIOD))
            for start in range(0, numbers.size, _NOISE_PERIOD):
                numbers[start : start + _NOISE_PERIOD] *= factors[: numbers.size - start]
        # A kernel rounds its parameters too. Only some runs move them, as one may select a branch.
        if self._runs % 4 == 3 or not self._floats:
            for name, value in params.items():
                if isinstance(value, float):
                    params[name] = value * (1 + _NUDGE * float(noise.standard_normal()))
        self._runs += 1
        for name, moved in self._try(inputs, params).items():
            if moved.dtype.kind not in "fc":
                continue
            slope = np.abs(moved - self.expected[name]).reshape(-1).astype(np.float64, copy=False)
            slope /= _NUDGE
            slope[~(slope <= min(_JUMP * self._scale[name], 1e308))] = 0
            earlier = self._slopes.get(name)
            self._slopes[name] = slope if earlier is None else np.maximum(slope, earlier, out=slope)

    @cached_property
    def _scale(self) -> dict[str, float]:
        inputs = self.largest_input if self.inputs else 0.0
        return {name: max(inputs, largest_finite(values)) for name, values in self.expected.items()}

    @cached_property
    def growth(self) -> dict[str, float]:
        """For each output, how rounding errors add up over the terms behind one element."""
        fan_in = dict.fromkeys(self.expected, LEAST_FAN_IN)
        for name in self._floats or [name for name, x in self.inputs.items() if x.size]:
            size = self.inputs[name].size
            for position in {size // 2, 0, int(size * 0.381966)}:
                for output, changed in self._reach(name, position).items():
                    terms = changed * size / max(self.expected[output].size, 1)
                    fan_in[output] = max(fan_in[output], terms)
        # The rounding errors of many equal terms add up instead of cancelling.
        repetitive = max((_repetition(self.inputs[name]) for name in self._floats), default=0)
        return {name: max(math.sqrt(n), n / 16 * repetitive) for name, n in fan_in.items()}

    def _reach(self, name: str, position: int) -> dict[str, int]:
        """How many elements of each output depend on one input element."""
        for use_nan in (True, False) if name in self._floats else (False,):
            inputs = self._copies()
            flat = inputs[name].reshape(-1)
            with np.errstate(all="ignore"):
                flat[position] = np.nan if use_nan else flat[position] * 0.5 + (flat[position] == 0)
            reach = {
                output: int(
                    np.count_nonzero((moved != (old := self.expected[output])) & (old == old))
                )
                for output, moved in self._try(inputs).items()
            }
            if any(reach.values()):
                return reach
        return {}


def _repetition(values: Array) -> float:
    """The share of the elements that are alike, at the resolution of a long sum."""
    if values.size <= 256:
        return 0.0
    sample = widened(values.reshape(-1)[:: max(values.size // 4096, 1) | 1])
    if np.unique(sample).size <= 16:
        return 1.0
    sample = np.sort(sample.real[np.isfinite(sample)])
    ends = np.searchsorted(sample, sample + largest_finite(values) / 1024, "right")
    return float((ends - np.arange(sample.size)).max(initial=0)) / max(sample.size, 1)


def largest_finite(values: Array, ceiling: float = math.inf) -> float:
    if values.dtype.kind not in "fiu" or values.itemsize < 4:
        values = widened(values)
    if values.dtype.kind != "c" and values.size:
        largest = max(abs(float(values.max())), abs(float(values.min())))
        if largest < ceiling:
            return largest
    sizes = np.abs(values)
    return float(sizes.max(initial=0, where=sizes < ceiling))
