"""NumPy's adapter, which the others refine."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np

from opcase.arrays.adapters.numpy_steps import traced
from opcase.arrays.disturbance import Disturbance
from opcase.arrays.dtypes import Array, name_of
from opcase.arrays.spec import Shape
from opcase.errors import Skip
from opcase.options import HOST

# A reference, from its inputs by name to its outputs by name, in its own library's arrays.
Computation = Callable[[dict[str, Any]], dict[str, Any]]


class Arithmetic(NamedTuple):
    """How one run of a reference computes."""

    # Whether it gets the call's own dtypes, and its casts round as they say.
    as_written: bool = False
    disturbance: Disturbance | None = None
    # The inputs whose steps are disturbed.
    followed: Collection[str] = ()
    device: str = HOST
    # The dtypes of the call's tensors. A cast to one of those is no part of what the op means.
    dtypes: Collection[str] = ()

    def widened_types(self, working: str) -> dict[str, str]:
        """For each dtype that a reference may name, the one that it gets instead."""
        narrow = [dtype for dtype in ("float16", "bfloat16") if dtype in self.dtypes]
        if working == "float32":
            return dict.fromkeys(narrow, "float32")
        return dict.fromkeys([*narrow, "float32"], "float64") | {"complex64": "complex128"}


def working_type(inputs: Mapping[str, Array]) -> str:
    """The precision of a run whose inputs have been widened."""
    is_single = any(values.dtype in (np.float32, np.complex64) for values in inputs.values())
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

    def run(
        self, compute: Computation, inputs: Mapping[str, Array], how: Arithmetic
    ) -> dict[str, Any]:
        """A reference's outputs, with the library's arrays turned into NumPy's."""
        arrays = dict(inputs)
        if how.disturbance:
            arrays |= {name: traced(inputs[name], how.disturbance) for name in how.followed}
        with np.errstate(all="ignore"):
            return compute(arrays)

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
