"""NumPy's adapter, which the others refine."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from opcase.arrays.adapters.limits import limits_as_written
from opcase.arrays.adapters.numpy_steps import Traced, Watch
from opcase.arrays.disturbance import Disturbance, Notes, Origin, TieBreak
from opcase.arrays.dtypes import DTYPES, INTEGERS, Array, name_of
from opcase.arrays.neutral import Placed, dtype_name
from opcase.arrays.spec import Shape
from opcase.errors import Skip
from opcase.options import HOST

# A reference, from its inputs by name to its outputs by name, in its own library's arrays.
Computation = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Arithmetic:
    """How one run of a reference computes."""

    # Whether it gets the call's own dtypes, and its casts round as they say.
    as_written: bool = False
    disturbance: Disturbance | None = None
    # The inputs that a disturbance is told are narrow.
    narrow_inputs: Collection[str] = ()
    tie_break: TieBreak | None = None
    device: str = HOST
    # Whether an op that would stop its device, as on an index out of range, must raise instead.
    vets: bool = False
    # Some inputs and some outputs: the run then gives the gradients of those for these.
    differentiate: tuple[Sequence[str], Sequence[str]] | None = None
    # For a reference that is written for the call's own dtypes: those of its inputs and outputs.
    input_dtypes: Collection[str] = ()
    output_dtypes: Collection[str] = ()
    # Where the run leaves what it has seen of the reference.
    notes: Notes = field(default_factory=Notes)

    def widened_types(self, working: str) -> dict[str, str]:
        """For each dtype that a reference may name, the one that it computes in instead."""
        own = (*self.input_dtypes, *self.output_dtypes)
        narrow = [dtype for dtype in ("float16", "bfloat16") if dtype in own]
        if working == "float32":
            return dict.fromkeys(narrow, "float32")
        return dict.fromkeys([*narrow, "float32"], "float64") | {"complex64": "complex128"}

    @property
    def kept_casts(self) -> set[str]:
        """A cast to 16 bits is deliberate if every float input is wider."""
        floats = [DTYPES[name].part for name in self.input_dtypes if name not in INTEGERS]
        is_wide = min((dtype.bits for dtype in floats), default=0) > 16
        return {"float16", "bfloat16"} if is_wide else set()


def working_type(inputs: Mapping[str, Placed]) -> str:
    """The precision of a run whose inputs have been widened."""
    is_single = any(dtype_name(values) in ("float32", "complex64") for values in inputs.values())
    return "float32" if is_single else "float64"


class NoGradient(Skip):
    """A function's outputs are not connected to its inputs."""


class Adapter:
    """One array library."""

    array_types: ClassVar[tuple[type[Any], ...]] = (np.ndarray, np.generic)
    # Whether two of its arrays can share memory, so that a write to one shows in the other.
    has_views: ClassVar[bool] = True

    def dtype_of(self, array: Any) -> str:
        return name_of(np.dtype(array.dtype))

    def place_of(self, array: Any) -> tuple[int, Shape]:
        """An array's address, and its strides in elements; no strides if it has none."""
        if not isinstance(array, np.ndarray):
            return id(array), ()
        return array.ctypes.data, tuple(step // array.itemsize for step in array.strides)

    def device_of(self, array: Any) -> str:
        """As --device would name it."""
        return HOST

    def strided(self, array: Any) -> Any:
        """The same values in an ordinary array. Raises TypeError if they fit in none."""
        return array

    def to_host(self, array: Any) -> Array:
        """A dense NumPy copy, bit for bit, in this machine's byte order."""
        copy = np.array(array, order="C")
        return copy if copy.dtype.isnative else copy.astype(copy.dtype.newbyteorder("="))

    def kept(self, array: Any) -> Placed:
        """A dense copy to judge by, which stays on the array's device if it can be judged there."""
        return self.to_host(array)

    def from_host(self, values: Array, device: str = HOST) -> Any:
        """With the same strides where the library has them, and perhaps on the same memory."""
        return values

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def copy(self, array: Any) -> Any:
        return array.copy()

    def dense(self, array: Any) -> Any:
        """The array itself if it has no gaps, or else a copy."""
        return np.require(array, requirements="C")

    def view(self, memory: Any, start: int, shape: Shape, strides: Shape) -> Any:
        """A part of a dense, flat array. All counts are in elements."""
        steps = [step * memory.itemsize for step in strides]
        return np.lib.stride_tricks.as_strided(memory[start:], shape, steps, subok=True)

    def was_written(self, array: Any) -> bool:
        """Whether the library knows of a write to it, which may have left its values the same."""
        return False

    def zeros_like(self, array: Any) -> Any:
        return np.zeros_like(array)

    def requires_gradient(self, array: Any) -> bool:
        return False

    def as_function(self, given: Any) -> Any:
        """What to call for something that a user gives as a function."""
        return given

    @contextmanager
    def own_random_state(self, seed: int | None) -> Iterator[None]:
        state = np.random.get_state()
        try:
            if seed is not None:
                np.random.seed(seed)
            yield
        finally:
            np.random.set_state(state)

    def place_for_references(self, device: str) -> str:
        """Where the arrays of a reference lie, for a kernel on this device."""
        return HOST

    def placed(self, values: Array, device: str) -> Placed:
        """The values in that place, perhaps in the same memory."""
        return values

    def run(
        self, compute: Computation, inputs: Mapping[str, Placed], how: Arithmetic
    ) -> dict[str, Placed]:
        """A reference's outputs. They lie where `placed` puts arrays, as the inputs may."""
        arrays, notes = dict(inputs), how.notes
        # What leaves the trace may do anything.
        notes.has_thresholds = notes.is_opaque = notes.may_use_pointers = True
        if how.disturbance:
            watch = Watch(how.disturbance, notes, how.tie_break)
            for name, values in inputs.items():
                arrays[name] = watch.traced(values, Origin(name in how.narrow_inputs, True))
        limits = limits_as_written(np, notes.asked_limits, how.as_written)
        with np.errstate(all="ignore"), limits if how.input_dtypes else nullcontext():
            outputs = compute(arrays)
        if how.disturbance:
            notes.has_outsiders |= not all(isinstance(x, Traced) for x in outputs.values())
        return outputs

    def run_within_memory(
        self, compute: Computation, inputs: Mapping[str, Placed], how: Arithmetic
    ) -> dict[str, Placed]:
        """As `run`, and in slices if the whole does not fit."""

        def run_wide(part: dict[str, Placed]) -> dict[str, Placed]:
            plain = replace(how, as_written=False, disturbance=None, tie_break=None)
            return self.run(compute, part, plain)

        return how.notes.slicer.run(partial(self.run, compute, how=how), run_wide, dict(inputs))

    def allowing_gradients(self) -> AbstractContextManager[Any]:
        """Arrays that are made in here can be differentiated, whatever mode the caller is in."""
        return nullcontext()

    def differentiate(
        self,
        function: Callable[[list[Any]], list[Any]],
        inputs: Sequence[Any],
        incoming: Sequence[Any | None],
    ) -> tuple[list[Any], list[Any]]:
        """A function's outputs, and its inputs' gradients: None where it gives none.

        `incoming` has those of the outputs.
        """
        raise NoGradient("NumPy computes no gradients")
