"""For `thorough`: values that the reference takes, far outside the range of the example's."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from opcase.arrays.dtypes import INTEGERS
from opcase.generate.vary import floats
from opcase.generate.vary.change import Change, Values, to_values
from opcase.generate.vary.extremes import PAST_FLOAT16, ladder
from opcase.generate.vary.integers import Integers, have_same_results, leaving_unread
from opcase.generate.vary.structure import Structure

# Past the range of float16, past that of a square in float32, and near the end of float32's.
_FAR_SMALLER = (2.0**-24, 2.0**-66, 2.0**-120)
_SMALLER_IN_FLOAT16 = (2.0**-12, 2.0**-8)
# Enough for the exponential of a gate to overflow, and for that of a sum of gates.
_LARGER_GATES = (128, 8)
# Past what 16 bits hold, past what float32 holds exactly, and past 32 bits.
_INTEGER_OFFSETS = (1 << 16, 1 << 24, 1 << 32)
# Bytes with fewer values than this are likely to hold a narrower type, such as int4.
_WHOLE_BYTES = 100
_LEAST_FACTOR = 1e-3


def far_floats(structures: Mapping[str, Structure]) -> Iterator[Change]:
    """Each input alone."""
    for name, each in structures.items():
        if each.constant:
            words = f"values of both signs in the place of {each.constant:g} in {name}"
            yield Change("signs", words, partial(_in_both_signs, name))
        if not each.is_noise:
            continue
        if each.dtype == "float16":
            yield ladder("small-values", [name], _SMALLER_IN_FLOAT16)
        elif each.is_signed or each.is_a_size:
            yield from (ladder("small-values", [name], [factor]) for factor in _FAR_SMALLER)
        if not each.is_signed:
            yield ladder("large-values", [name], _LARGER_GATES)
        elif each.dtype != "float16":
            yield ladder("large-values", [name], [PAST_FLOAT16])
        if each.is_as_rand_gives:
            yield Change("signs", f"{name} lowered by 2", partial(_lowered, name))


def _in_both_signs(name: str, values: Values) -> Values:
    return {name: floats.times(values[name], name, 0.5, 8, is_signed=True)}


def _lowered(name: str, values: Values) -> Values:
    return {name: values[name] - 2}


def far_integers(integers: Integers) -> Iterator[Change]:
    for name, x in integers.codes.items():
        least, most = integers.limits(name)
        if int(x.max()) - int(x.min()) > _WHOLE_BYTES:
            # Symmetric codes have no -128.
            ends = np.where(x > x.mean(), most, least if x.min() == least else max(least, -most))
            yield integers.change("large-values", f"{name} at the ends of its range", name, ends)
    # Beside floats, an integer is an index or a count.
    if all(tensor.dtype in INTEGERS for tensor in integers.own.call.inputs.values()):
        for name in integers.counts:
            yield from _as_numbers(integers, name)


def _as_numbers(integers: Integers, name: str) -> Iterator[Change]:
    x, (least, most) = integers.counts[name], integers.limits(name)
    for offset in (offset for offset in _INTEGER_OFFSETS if offset + int(x.max()) <= most):
        # One that becomes a size, as in bincount, has changed the result's shape by now.
        moved, flat = (integers.attempt(integers.given({name: n + offset})) for n in (x, 0 * x))
        # A reference that only compares them with a small number has no use for these.
        if not moved or not flat or have_same_results(moved, flat):
            return
        yield integers.change("large-values", f"{name} offset by {offset}", name, x + offset)
        if offset == _INTEGER_OFFSETS[0] and least < 0 <= x.min():
            signed = x * np.resize([1, -1, -1], x.shape)
            yield integers.change("signs", f"both signs in {name}", name, signed)


def factors_of_zero(settings: Values) -> Iterator[Change]:
    """Not an eps, which a kernel may need, and not 1, for which it may take 0 to stand."""
    for name, value in settings.items():
        if type(value) is float and _LEAST_FACTOR < abs(value) != 1:
            change = to_values("history", f"{name}=0.0", {name: 0.0})
            yield leaving_unread(change)
