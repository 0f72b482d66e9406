"""Inputs that use the whole range of their type, or as much of it as the op can take.

The range is widened in steps, from narrow to wide, until the result no longer fits its type. An
input that makes the reference raise or grow slow on the way is an index or a count, and is left.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from opcase.arrays.dtypes import (
    DTYPES,
    INTEGERS,
    Array,
    every_value,
    float_limits,
    integer_limits,
    narrowed,
    widened,
)
from opcase.arrays.rng import Rng
from opcase.arrays.spec import TensorSpec, as_stored
from opcase.faults import IfValid
from opcase.judge.problem import Problem
from opcase.ops.reference import Tensors

# Gives the problem with new values for some of its inputs.
Remake = Callable[[Tensors], Problem]
# Bits of range. The reference computes in int64, where sums of wider values would wrap.
_WIDTHS = (5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 30, 31, 32, 40, 56)
# A reference that becomes this many times slower, and takes this long, loops over a value.
_MOST_SLOWDOWN = 16
_NOTICEABLE_SECONDS = 0.25
# One element in this many is an end of the range.
_SHARE_OF_ENDS = 16


def over_whole_ranges(
    problem: Problem, open_inputs: Sequence[str], remake: Remake, with_wide: bool
) -> Iterator[tuple[Problem, str]]:
    """The problem with the widest bytes that it takes, then the widest integers; each in words."""
    tensors = {name: problem.call.inputs[name] for name in open_inputs}
    tensors = {name: tensor for name, tensor in tensors.items() if _has_range(tensor)}
    in_bytes = [name for name, tensor in tensors.items() if DTYPES[tensor.dtype].bits <= 8]
    wide = [
        n for n, t in tensors.items() if with_wide and t.dtype in INTEGERS and n not in in_bytes
    ]
    for names in (in_bytes, wide):
        if len(names) > 1:
            names = [name for name in names if _widest(problem, [name], remake)]
        if names and (widest := _widest(problem, names, remake)):
            yield widest, " and ".join(f"{n} {_range_of(widest.inputs[n])}" for n in names)


def _has_range(tensor: TensorSpec) -> bool:
    """A bool has no more values than it gets anyway, and a scale's range spans all of float32."""
    return bool(tensor.size) and tensor.dtype not in ("bool", "float8_e8m0fnu")


def _widest(problem: Problem, names: Sequence[str], remake: Remake) -> Problem | None:
    """None for an index or a count, whose size may well be what uses up the memory."""
    with suppress(MemoryError), IfValid():
        return _widened_in_steps(problem, names, remake)
    return None


def _widened_in_steps(problem: Problem, names: Sequence[str], remake: Remake) -> Problem | None:
    """Raises what the reference does, or TimeoutError."""
    tensors = {name: problem.call.inputs[name] for name in names}
    most = max(DTYPES[tensor.dtype].bits for tensor in tensors.values())
    widths = [width for width in _WIDTHS if width <= most] or [most]

    def with_width(width: int) -> Problem:
        values = {name: _drawn(name, tensor, width) for name, tensor in tensors.items()}
        return remake(values)

    if most <= 8:  # no count in a byte is costly, so the widest can be tried first
        candidates = map(with_width, reversed(widths))
        return next((each for each in candidates if _fits(each.oracle.expected, problem)), None)
    widest, fastest = None, float("inf")
    for width in widths:
        candidate, started = with_width(width), time.process_time()
        if not _fits(candidate.oracle.expected, problem):
            break
        seconds = time.process_time() - started
        if seconds > max(_MOST_SLOWDOWN * fastest, _NOTICEABLE_SECONDS):
            raise TimeoutError
        widest, fastest = candidate, min(fastest, seconds)
    return widest


def _drawn(name: str, tensor: TensorSpec, width: int) -> Array:
    rng, bits = Rng("whole range", name, tensor.shape), DTYPES[tensor.dtype].bits
    if tensor.dtype in INTEGERS:
        count = 1 << min(width, bits)
        low = -count // 2 if integer_limits(tensor.dtype)[0] else 0
        choices = np.array([low, low + count - 1])
        values = low + _below(rng, count, tensor.shape)
    else:
        codes = every_value(tensor.dtype)
        # Each bit less of width takes the square root of the largest value.
        largest = float_limits(tensor.dtype)[2] ** 0.5 ** max(bits - width, 0)
        codes = np.sort(codes[np.abs(codes) <= largest])
        choices, values = codes[[0, -1]], codes[rng.integers(0, len(codes), tensor.shape)]
    # A permutation, so that even a small tensor has both ends.
    kind = rng.permutation(tensor.size).reshape(tensor.shape) % (2 * _SHARE_OF_ENDS)
    values = np.where(kind < 2, choices[kind % 2], values)
    return as_stored(tensor, narrowed(np.asarray(values), tensor.dtype))


def _below(rng: Rng, count: int, shape: tuple[int, ...]) -> Array:
    """In two halves, as one draw has too few random bits for the widest range."""
    half = 1 << 28
    return np.asarray((rng.integers(0, half, shape) * half + rng.integers(0, half, shape)) % count)


def _fits(outputs: Tensors, problem: Problem) -> bool:
    for name in problem.compared:
        values, dtype = widened(outputs[name]), problem.call.outputs[name].dtype
        if dtype in INTEGERS:
            if (widened(narrowed(values, dtype)) != values).any():
                return False
        elif not (np.abs(values) <= float_limits(dtype)[2]).all():
            return False
    return True


def _range_of(values: Array) -> str:
    wide = widened(values)
    return f"from {wide.min().item():.10g} to {wide.max().item():.10g}"
