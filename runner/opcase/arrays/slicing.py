"""Running a reference in slices, where its intermediates do not fit in memory.

Attention with 32 heads over 32,768 tokens has 275 GB of scores in float64, but no head depends on
another. Such an axis is found by experiment: the reference must give the same for some rows as it
does for two parts of them. A run that is out of memory is then halved, until its parts fit.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from opcase.arrays import neutral
from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.neutral import Placed, agree_in_float64, namespace
from opcase.arrays.spec import Shape
from opcase.faults import IfValid, is_out_of_memory
from opcase.machine import free_memory
from opcase.options import byte_size

Arrays = dict[str, Placed]
# It may overwrite its inputs.
Run = Callable[[Arrays], Arrays]

# A call with fewer elements than this is not worth preparing for.
_FEWEST = 1 << 12
# The rows of the experiment. A window or a block that the reference has is likely to be shorter.
_MOST_TRIED_UNITS = 384
# Where even two rows do not fit, the experiment crops the other axes to these lengths.
_CROPPED = (256, 32, 4)
_MOST_GUESSES = 48
# How the parts of an output are joined, if not along an axis.
_SUM, _EITHER = "sum", "either"


class Cut(NamedTuple):
    """A way to cut a call."""

    # For each input that is cut, its axis.
    axes: dict[str, int]
    # For each output: the axis along which its parts are joined, or else how.
    joins: dict[str, int | str]

    def units(self, inputs: Arrays) -> int:
        """Axes of different lengths are cut in proportion, as grouped heads must be."""
        return math.gcd(*(inputs[name].shape[axis] for name, axis in self.axes.items()))

    def part(self, inputs: Arrays, start: int, stop: int) -> Arrays:
        part, units = dict(inputs), self.units(inputs)
        for name, axis in self.axes.items():
            step = inputs[name].shape[axis] // units
            part[name] = _along(inputs[name], axis, start * step, stop * step)
        return part

    def joined(self, first: Arrays, second: Arrays) -> Arrays:
        return {name: _joined(first[name], second[name], how) for name, how in self.joins.items()}


class Rows(NamedTuple):
    """Some of the units into which a cut divides its tensors. By default nothing is cut."""

    axes: Mapping[str, int] = {}
    units: int = 1
    stretches: Sequence[range] = ()

    def shape_of(self, name: str, shape: Shape) -> Shape:
        axis, count = self.axes.get(name), sum(map(len, self.stretches))
        return tuple(n // self.units * count if at == axis else n for at, n in enumerate(shape))

    def in_whole(self, name: str, shape: Shape, axis: int, position: int) -> int:
        """Where a position along an axis of these rows lies in the tensor of that shape."""
        if self.axes.get(name) != axis:
            return position
        step = shape[axis] // self.units
        for stretch in self.stretches:
            if position < step * len(stretch):
                break
            position -= step * len(stretch)
        return step * stretch.start + position

    def taken(self, name: str, values: Placed) -> Placed:
        """A copy of these rows of a tensor, or the tensor itself if it is not cut."""
        if (axis := self.axes.get(name)) is None:
            return values
        step = values.shape[axis] // self.units
        parts = [_along(values, axis, step * s.start, step * s.stop) for s in self.stretches]
        return namespace(values).concat(parts, axis=axis)

    def of(self, tensors: Mapping[str, Placed]) -> Arrays:
        return {name: self.taken(name, values) for name, values in tensors.items()}


def _along(values: Placed, axis: int, start: int, stop: int) -> Placed:
    return values[(slice(None),) * axis + (slice(start, stop),)]


def _joined(first: Placed, second: Placed, how: int | str) -> Placed:
    if isinstance(how, int):
        return namespace(first).concat([first, second], axis=how)
    return first + second if how == _SUM else first


class Slicer:
    """Makes the runs of one reference on one call, and remembers which must be cut."""

    def __init__(self) -> None:
        # By the shapes of inputs that did not fit.
        self._cuts: dict[Any, Cut] = {}
        # Whether a whole run has been seen to leave its inputs as they were.
        self._only_reads = False

    def run(self, run: Run, run_wide: Run, inputs: Arrays) -> Arrays:
        """`run_wide` is the same reference in float64 and undisturbed, for the experiment."""
        if sum(map(neutral.size, inputs.values())) < _FEWEST:
            return run(inputs)
        if _shapes(inputs) not in self._cuts:
            before = {} if self._only_reads else {n: neutral.checksum(x) for n, x in inputs.items()}
            outputs, fault = _attempt(run, inputs)
            has_written = any(neutral.checksum(inputs[name]) != before[name] for name in before)
            if outputs is not None:
                self._only_reads = not has_written
                return outputs
            if has_written:
                raise _with_reason(fault, "it had already written to its inputs")
            self._learn_cut(run_wide, inputs, fault)
        return self._in_halves(run, run_wide, inputs)

    def _in_halves(self, run: Run, run_wide: Run, inputs: Arrays) -> Arrays:
        cut, parts = self._cuts[_shapes(inputs)], []
        units = cut.units(inputs)
        for ends in ((0, units // 2), (units // 2, units)):
            part, outputs = cut.part(inputs, *ends), None
            if _shapes(part) not in self._cuts:
                outputs, fault = _attempt(run, _copies(part))
                if outputs is None and cut.units(part) > 1:
                    self._cuts[_shapes(part)] = cut
                elif outputs is None:
                    self._learn_cut(run_wide, part, fault)
            parts.append(self._in_halves(run, run_wide, part) if outputs is None else outputs)
        return cut.joined(*parts)

    def _learn_cut(self, run_wide: Run, inputs: Arrays, fault: Exception | None) -> None:
        if not (cut := find_cut(run_wide, inputs)):
            raise _with_reason(fault, "no axis was found along which its results are independent")
        self._cuts[_shapes(inputs)] = cut


def _with_reason(fault: Exception | None, reason: str) -> Exception:
    assert fault
    # A device's own message says how much it had.
    free = f"; {byte_size(free_memory())} was free" if isinstance(fault, MemoryError) else ""
    return type(fault)(
        f"the reference does not fit, and cannot be run in slices, as {reason}: {fault}{free}"
    )


def _attempt(run: Run, inputs: Arrays) -> tuple[Arrays | None, Exception | None]:
    """The outputs, or the want of memory. That comes without its traceback, which holds tensors."""
    try:
        return run(inputs), None
    except Exception as error:
        if not (place := is_out_of_memory(error)):
            raise
        words = str(error).partition("\n")[0]
    return None, MemoryError(words) if place == "host" else RuntimeError(words)


def _shapes(inputs: Mapping[str, Placed]) -> Any:
    return tuple(tuple(values.shape) for values in inputs.values())


def _copies(inputs: Arrays) -> Arrays:
    return {name: neutral.dense_copy(values) for name, values in inputs.items()}


def find_cut(run_wide: Run, inputs: Arrays, leader: str = "") -> Cut | None:
    """With a `leader`, that input is cut, and some output has as many rows."""
    leaders = [leader] if leader else sorted(inputs, key=lambda n: -neutral.size(inputs[n]))[:6]
    for axes in itertools.islice(likely_axes(inputs, leaders), _MOST_GUESSES):
        for rows in _experiments(Cut(axes, {}), inputs):
            joins, fault = _attempt(partial(_joins, run_wide, axes), rows)
            if joins and (not leader or int in map(type, joins.values())):
                return Cut(axes, joins)
            if not fault:
                break
    return None


def likely_axes(inputs: Arrays, leaders: list[str]) -> Iterator[dict[str, int]]:
    """Axes that might go together. Outer ones come first, and those of the first leaders."""
    seen = []
    for axis in range(max(values.ndim for values in inputs.values())):
        for leader in leaders:
            if axis >= inputs[leader].ndim or (shape := inputs[leader].shape)[axis] < 2:
                continue
            choices = [
                [axis] if name == leader else _matching_axes(values.shape, shape, axis)
                for name, values in inputs.items()
            ]
            for chosen in itertools.islice(itertools.product(*choices), _MOST_GUESSES // 4):
                axes = {name: at for name, at in zip(inputs, chosen, strict=True) if at is not None}
                if axes not in seen and Cut(axes, {}).units(inputs) > 1:
                    seen.append(axes)
                    yield axes


def _matching_axes(shape: Shape, leaders: Shape, axis: int) -> list[int | None]:
    """The likeliest first. None stands for an input that is not cut."""
    equal = [at for at, dim in enumerate(shape) if dim == leaders[axis]]
    is_alike = axis < len(shape) and shape[axis] > 1 and not leaders[axis] % shape[axis]
    # Of fewer axes it is a table for each position, or a weight whose length happens to divide.
    likely = [axis] * is_alike if len(shape) >= len(leaders) else equal
    return list(dict.fromkeys([*likely, None, *equal, *[axis] * is_alike]))


def _experiments(cut: Cut, inputs: Arrays) -> Iterator[Arrays]:
    """Smaller and smaller parts of the call, for as long as they do not fit."""
    units = min(cut.units(inputs), _MOST_TRIED_UNITS)
    while True:
        yield (rows := cut.part(inputs, 0, units))
        if units == 2:
            break
        units = max(units // 8, 2)
    # Cropping could put an index out of range, which a GPU does not survive.
    indices = [x for x in inputs.values() if neutral.dtype_name(x) in INTEGERS - {"bool"}]
    if all(neutral.is_in_host_memory(x) for x in indices):
        for length in _CROPPED:
            yield {name: _cropped(x, length, cut.axes.get(name)) for name, x in rows.items()}


def _cropped(values: Placed, length: int, but: int | None) -> Placed:
    return values[..., *(slice(None if axis == but else length) for axis in range(values.ndim))]


def _joins(run_wide: Run, axes: dict[str, int], rows: Arrays) -> dict[str, Any]:
    """How the outputs of two parts give those of the whole; nothing if they do not."""
    cut = Cut(axes, {})
    units = cut.units(rows)
    middle, joins = max(units // 3, 1), {}
    whole, first, second = dict[str, Placed](), dict[str, Placed](), dict[str, Placed]()
    with IfValid() as attempt:
        whole, first, second = (
            run_wide({name: neutral.widened(x) for name, x in cut.part(rows, *ends).items()})
            for ends in ((0, units), (0, middle), (middle, units))
        )
    if attempt.error or not whole.keys() == first.keys() == second.keys():
        return {}
    for name in whole:
        parts = [neutral.plain(each[name]) for each in (whole, first, second)]
        if (how := next((how for how in _ways(*parts) if _is_so(how, *parts)), None)) is None:
            return {}
        joins[name] = how
    return joins


def _ways(whole: Placed, first: Placed, second: Placed) -> list[int | str]:
    if not whole.ndim == first.ndim == second.ndim:
        return []
    lengths = zip(whole.shape, first.shape, second.shape, strict=True)
    differing = {axis: dims for axis, dims in enumerate(lengths) if len(set(dims)) > 1}
    if not differing:
        return [_SUM, _EITHER]
    return [axis for axis, (n, a, b) in differing.items() if n == a + b and len(differing) == 1]


def _is_so(how: int | str, whole: Placed, first: Placed, second: Placed) -> bool:
    # An output that is the same in both parts may be a maximum, unless it has many elements.
    if how == _EITHER and not (neutral.size(whole) > 1 and agree_in_float64(whole, second)):
        return False
    return agree_in_float64(whole, _joined(first, second, how))
