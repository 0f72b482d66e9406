"""Floats at other scales, rows that are nearly equal, and values that need all their bits."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import INTEGERS, float_limits
from opcase.arrays.grid import Grid
from opcase.arrays.neutral import Placed
from opcase.arrays.slicing import Rows
from opcase.arrays.spec import Shape
from opcase.generate.vary.change import Change, Values
from opcase.generate.vary.floats import scaled, times
from opcase.judge.measure.oracle import Oracle

# Past what float16 can square, past where exp overflows in float32, and where it does in float16.
_LARGER = (1024, 64, 8)
# A kernel that holds bfloat16 data in float16 loses no digits, and fails only here.
PAST_FLOAT16 = 2**17
# float16 data grows until it cannot be squared. Much further, any stored sum or score overflows.
_LARGEST_HALF = 512
_LARGER_TOGETHER = (32, 4)
# A variance under the usual eps, and one that float16 can still square.
_SMALLER = (2.0**-12, 2.0**-8)
# Two scales of this size have a product that float16 cannot hold.
_SMALLER_SIZES = (2.0**-7, 2.0**-4)
_LARGE_ROW, _SMALL_ROW = 64, 2.0**-10
# Close rows differ by this share, or by a few roundings if that is more.
_CLOSE = 2.0**-13
# The rows that are changed, by their number from the end.
_NEAR, _NEARER, _NEGATIVE, _LARGE, _SMALL, _ZERO = range(6)


def hard_rows(
    values: Values, noise: Sequence[str], judged: Rows, with_zeros: bool
) -> Iterator[Change]:
    """Each in other rows, so that one call has them all.

    `noise` names inputs of no structure, and only `judged` rows are chosen.
    """
    matrices = [name for name in noise if values[name].ndim > 1] or noise
    if not matrices:
        return
    lead, shape = matrices[0], values[matrices[0]].shape
    alike = [name for name in matrices if values[name].shape == shape]
    designs: Sequence[tuple[str, str, int, Sequence[str], Callable[[Placed], Placed]]] = (
        ("signs", "no positive value", _NEGATIVE, alike, lambda row: -abs(row)),
        ("large-values", f"{_LARGE_ROW} times the size", _LARGE, [lead], _by(_LARGE_ROW)),
        ("small-values", f"1/{1 / _SMALL_ROW:g} of the size", _SMALL, alike, _by(_SMALL_ROW)),
        ("small-values", "only zeros", _ZERO, alike, _by(0)),
    )
    for kind, what, role, names, design in designs:
        at = _row_for(role, lead, shape, judged)
        if at is not None and (with_zeros or role != _ZERO):
            words = f"{what} in row {at} of {' and '.join(names)}"
            change = partial(_with_part, names, partial(_row, at), design)
            yield Change(kind, words, change, is_extreme=True)
    as_long = [n for n in matrices if values[n].shape[-1] == shape[-1] and len(shape) > 1]
    if as_long and (len(as_long) > 1 or len(_rows(values[lead])) > 2):
        words = f"nearly equal rows in {' and '.join(as_long)}"
        change = partial(_with_close_rows, as_long, judged)
        yield Change("close-rows", words, change, is_extreme=True)


def small_entry(values: Values, noise: Sequence[str], judged: Rows) -> Iterator[Change]:
    """For a norm over several axes, in a call too large to be made again at another scale."""
    for lead in [name for name in noise if values[name].ndim > 2][:1]:
        shape = values[lead].shape
        axis = next((at for at, dim in enumerate(shape[:-2]) if dim > 1), 0)
        if judged.shape_of(lead, shape)[axis] > 1:  # the hard rows are in the last
            index = (*(0,) * axis, judged.in_whole(lead, shape, axis, 0))
            names = [name for name in noise if values[name].shape == shape]
            words = " and ".join(f"{name}{list(index)}" for name in names)
            change = partial(_with_part, names, itemgetter(index), _by(_SMALL_ROW))
            words = f"1/{1 / _SMALL_ROW:g} of the size in {words}"
            yield Change("small-values", words, change, is_extreme=True)


def _by(factor: float) -> Callable[[Placed], Placed]:
    return partial(scaled, factor=factor)


def _rows(values: Placed) -> Placed:
    """The elements of a vector are its rows."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


def _row_for(role: int, name: str, shape: Shape, judged: Rows) -> int | None:
    """From the end, where a causal op has the most to do. Some rows stay ordinary."""
    kept = judged.shape_of(name, leading := shape[:-1] or shape)
    if role >= (count := math.prod(kept)) - 1:
        return None
    index = np.unravel_index(count - 1 - role * (count // 13 | 1), kept)
    in_whole = [judged.in_whole(name, shape, axis, int(at)) for axis, at in enumerate(index)]
    return int(np.ravel_multi_index(in_whole, leading))


def _row(at: int, values: Placed) -> Placed:
    return _rows(values)[at : at + 1]


def _with_part(
    names: Sequence[str],
    part_of: Callable[[Placed], Placed],
    design: Callable[[Placed], Placed],
    values: Values,
) -> Values:
    """`part_of` gives a view."""
    changed = {name: neutral.dense_copy(values[name]) for name in names}
    for part in map(part_of, changed.values()):
        part[...] = design(part)
    return changed


def _with_close_rows(names: Sequence[str], judged: Rows, values: Values) -> Values:
    """Only a few, since a variance over all the rows may rightly be taken in one pass."""
    lead, changed = _rows(values[names[0]]), {}
    common = neutral.widened(lead[-1])
    for name in names:
        changed[name] = neutral.dense_copy(values[name])
        rows, dtype = _rows(changed[name]), neutral.dtype_name(values[name])
        shape, step = values[name].shape, max(_CLOSE, 8 * float_limits(dtype)[0])
        for at in {_row_for(role, name, shape, judged) for role in (_NEAR, _NEARER)} - {None}:
            rows[at] = neutral.narrowed(common + step * neutral.widened(rows[at]), dtype)
    return changed


def other_scales(
    values: Values, data: Sequence[str], sizes: Sequence[str], is_thorough: bool, is_gradient: bool
) -> Iterator[Change]:
    """Whole tensors made larger and smaller, which a result that sums over all the rows needs.

    The `sizes` only shrink, since a kernel may count on a gate or a step staying moderate.
    """
    if data:
        yield ladder("large-values", data[:1], _larger(values[data[0]], is_thorough, is_gradient))
    if len(data) > 1:
        yield ladder("large-values", data, _LARGER_TOGETHER)
    if data:
        yield ladder("small-values", data, _SMALLER)
    if sizes:
        yield ladder("small-values", [*data, *sizes], _SMALLER_SIZES)


def _larger(values: Placed, is_thorough: bool, is_gradient: bool) -> Sequence[float]:
    """Witness: a_float16_sum_that_is_stored."""
    peak = neutral.largest_finite(values)
    if neutral.dtype_name(values) == "bfloat16" and not is_gradient:
        return (PAST_FLOAT16, *_LARGER)
    if neutral.dtype_name(values) != "float16" or is_thorough or not peak:
        return _LARGER
    most = 2 ** math.floor(math.log2(_LARGEST_HALF / peak))
    return sorted({min(factor, max(most, _LARGER[-1])) for factor in _LARGER}, reverse=True)


def ladder(kind: str, names: Sequence[str], factors: Sequence[float]) -> Change:
    """By the first of these factors that the reference and the kernel take."""
    factor, *milder = factors
    power = round(math.log2(factor))
    how = f"times {factor}" if factor > 1 else f"divided by {1 / factor:g}"
    how = how if abs(power) <= 12 else f"times 2^{power}"
    return Change(
        kind,
        f"{' and '.join(names)} {how}",
        lambda values: {name: scaled(values[name], factor) for name in names},
        ladder(kind, names, milder) if milder else None,
        is_extreme=True,
    )


def low_bits(oracle: Oracle, names: Sequence[str]) -> Iterator[Change]:
    """Values that 16 bits cannot hold, and whose roundings would all push a result the same way.

    On ordinary data such roundings cancel in a long sum, and may then pass for float32's.
    Witness: float16_inside_a_mean.
    """
    singles = [name for name in names if oracle.dtypes[name] == "float32"]
    if singles and not (oracle.narrow_inputs or oracle.reduced_products):
        words = f"values between those of 16 bits in {' and '.join(singles)}"
        yield Change("low-bits", words, partial(_with_low_bits, oracle, singles))


def _with_low_bits(oracle: Oracle, names: Sequence[str], values: Values) -> Values:
    outputs = [name for name, x in oracle.exact.items() if neutral.dtype_name(x) not in INTEGERS]
    slopes, changed = oracle.gradients(names, outputs), {}
    for name in names:
        wide = neutral.widened(values[name])
        xp, spacing = neutral.namespace(wide), Grid.of("bfloat16").spacing(wide)
        way = xp.sign(neutral.like(slopes[name], wide) if name in slopes else wide)
        # Nearly half of float16's spacing, which is an eighth of bfloat16's.
        offsets = times(spacing / 8 * way, "low bits", 0.35, 0.48, is_signed=False)
        changed[name] = neutral.narrowed(xp.trunc(wide / spacing) * spacing + offsets, "float32")
    return changed
