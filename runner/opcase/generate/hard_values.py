"""Values that random data never has: runs of a special one, large offsets, near ties."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from opcase.arrays.dtypes import DTYPES, INTEGERS, Array, float_limits, narrowed, widened
from opcase.case.draft import UNSTATED
from opcase.case.recipe import Recipe
from opcase.generate.choices import Size
from opcase.generate.space import Space, Variation
from opcase.ops.reference import to_signature_order, to_stated_order

# Gives an input's new values, from its usual ones in float64 and its dtype.
_Change = Callable[[Array, str], Array]

# A few of any vector's lanes, and several of any kernel's blocks.
_SHORT_ROW = 67
_LONG_ROW = 16411
# The part of a row of length n. A prefix or a suffix covers whole blocks of any size.
_PLACES: dict[str, Callable[[int], slice]] = {
    "prefix": lambda n: slice(0, max(n - 3, 1)),
    "suffix": lambda n: slice(min(3, n - 1), n),
    "block": lambda n: slice(n // 5, n - n // 5),
    "whole row": lambda n: slice(0, n),
}
_LONG_PLACES = ("prefix", "suffix")
# In every type, and then those that leave nothing of the values in 16 bits.
_OFFSETS = (128, -128)
_WIDE_OFFSETS = (16384, -16384)
# Products of opposite offsets are scores far below the -1e4 or -5e4 that may stand for -inf.
_OPPOSITE_OFFSETS = (128, 1024)
_BELOW_SENTINELS = -(2.0**34)
# Near ties are this many roundings apart, which the judge still tells from equal.
_TIE_DISTANCE = 64


def variations(space: Space) -> Iterator[Variation]:
    for name, base in _free_inputs(space):
        yield from _special_runs(space, name, base)
        if _is_signed(space, name, base):
            yield from _offsets(space, name, base)
            yield from _near_ties(space, name, base)
    yield from _opposite_offsets(space)


def _free_inputs(space: Space) -> Iterator[tuple[str, Recipe]]:
    """Each input whose values follow from no other's, in a call that has it, once for each kind."""
    op = space.op
    for name in op.inputs:
        if op.derives(name) or name in op.dims_of:
            continue
        bases = [space.start, space.full]
        bases += [choice.apply(space.full) for factor in space.factors for choice in factor]
        kinds: dict[bool, Recipe] = {}
        for base in bases:
            if space.admits(base) and (tensor := base.valid_plan.spec[name]):
                kinds.setdefault(tensor.dtype in INTEGERS, base)
        yield from ((name, base) for base in kinds.values())


def _is_signed(space: Space, name: str, base: Recipe) -> bool:
    """Floats of both signs. An op that supplies one sign alone has a narrower domain."""
    if base.valid_plan.inputs[name].dtype in INTEGERS:
        return False
    values = widened(base.inputs(base.valid_plan, space.options)[name]).real
    is_open = name not in space.op.data and not base.draft.tensors.get(name, UNSTATED).source
    return is_open or bool((values < 0).any() and (values > 0).any())


def _designed(space: Space, changes: Mapping[str, _Change], recipe: Recipe) -> Recipe:
    plan = recipe.valid_plan
    usual, fixed = recipe.inputs(plan, space.options), {}
    for name, change in changes.items():
        dtype = plan.inputs[name].dtype
        values = to_signature_order(space.op, plan.spec, name, widened(usual[name]))
        changed = np.asarray(change(np.atleast_1d(values).copy(), dtype)).reshape(values.shape)
        fixed[name] = narrowed(to_stated_order(space.op, plan.spec, name, changed), dtype)
    return recipe.fixing(plan, fixed)


def _with_row(space: Space, name: str, base: Recipe, length: int) -> tuple[Recipe, list[Size]]:
    """With rows of that input as long as this, if the signature allows it."""
    for axis in space.axes_behind(base, name, slice(-1, None)):
        if resized := space.at_least(base, {axis: length}):
            return resized, [axis]
    return base, []


def _special_runs(space: Space, name: str, base: Recipe) -> Iterator[Variation]:
    dtype, listed = base.valid_plan.inputs[name].dtype, list(space.op.special.get(name, ()))
    others: list[float] = []
    if dtype == "bool":
        listed += [False, True]
    elif _is_signed(space, name, base):
        others = [0, -math.inf, math.inf, math.nan]
    elif dtype not in INTEGERS:
        others = [math.nan]
    if space.op.open_outputs:  # right kernels differ on whether NaN counts, and so on the size
        others = [value for value in others if math.isfinite(value)]
    short, long = (_with_row(space, name, base, length) for length in (_SHORT_ROW, _LONG_ROW))
    for label, value in {str(value): value for value in (*others, *listed)}.items():
        is_finite = math.isfinite(value)
        if not _holds(dtype, value):
            continue
        runs = [(place, "row", *short) for place in _PLACES]
        if long[1] and (value in listed or value == -math.inf):
            runs += [(place, "long row", *long) for place in _LONG_PLACES]
        for place, row, recipe, large in runs:
            where = place if place == "whole row" else f"{place} of a {row}"
            yield Variation(
                f"{name} {label} {where.replace(' of a', '')}",
                f"{label} as a {where} in {name}",
                recipe,
                feature="" if is_finite else "non-finite",
                design=partial(_designed, space, {name: partial(_with_run, value, place)}),
                large=large,
                may_give_nan=not is_finite,
                must_fit=is_finite and value not in listed,
            )


def _holds(dtype: str, value: float) -> bool:
    stored = widened(narrowed(np.array(value, float), dtype))
    if dtype in INTEGERS:
        return bool(stored == value)
    return bool(np.isfinite(stored) == math.isfinite(value))


def _with_run(value: float, place: str, values: Array, dtype: str) -> Array:
    """In every other row, so that the rest show whether it spreads."""
    rows = values.reshape(-1, values.shape[-1])
    rows[::2, _PLACES[place](rows.shape[1])] = value
    return rows


def _extreme(
    space: Space, words: str, base: tuple[Recipe, list[Size]], changes: Mapping[str, _Change]
) -> Variation:
    design = partial(_designed, space, changes)
    return Variation(words, words, base[0], "large-values", design, base[1], must_fit=True)


def _plus(offset: float) -> _Change:
    return lambda values, dtype: values + offset


def _far_below(values: Array, dtype: str) -> Array:
    return np.asarray((1 + np.abs(values)) * _BELOW_SENTINELS)


def _offsets(space: Space, name: str, base: Recipe) -> Iterator[Variation]:
    """A variance from the mean square, or a running maximum from a finite start, fails on these."""
    short, axes = _with_row(space, name, base, _SHORT_ROW)
    for label, typed in space.in_every_dtype(short).items():
        bits = DTYPES[typed.valid_plan.inputs[name].dtype].part.bits
        if bits < 16:
            continue
        suffix = f" in {label}" if label else ""
        for offset in _OFFSETS + _WIDE_OFFSETS if bits > 16 else _OFFSETS:
            words = f"{name} offset by {offset}{suffix}"
            yield _extreme(space, words, (typed, axes), {name: _plus(offset)})
        if bits == 32:
            yield _extreme(space, f"{name} below -1e10{suffix}", (typed, axes), {name: _far_below})


def _opposite_offsets(space: Space) -> Iterator[Variation]:
    base, op = space.start, space.op
    free = (name for name in base.valid_plan.inputs if not op.derives(name))
    signed = [name for name in free if _is_signed(space, name, base)]
    for (first, second), offset in itertools.product(
        itertools.combinations(signed, 2), _OPPOSITE_OFFSETS
    ):
        words = f"{first} offset by {offset} and {second} by {-offset}"
        yield _extreme(space, words, (base, []), {first: _plus(offset), second: _plus(-offset)})


def _near_ties(space: Space, name: str, base: Recipe) -> Iterator[Variation]:
    """A selection by the leading bits finds them all in one bucket."""
    if DTYPES[base.valid_plan.inputs[name].dtype].part.bits < 16:
        return
    for row, length in (("row", _SHORT_ROW), ("long row", _LONG_ROW)):
        recipe, axes = _with_row(space, name, base, length)
        if axes or length == _SHORT_ROW:
            design = partial(_designed, space, {name: _nearly_tied})
            words = f"near ties in each {row} of {name}"
            label = f"{name} near ties {row}"
            yield Variation(label, words, recipe, design=design, large=axes, must_fit=True)


def _nearly_tied(values: Array, dtype: str) -> Array:
    """Each row keeps its order, within a range of an eighth."""
    ranks = values.real.argsort(kind="stable").argsort()
    step = min(_TIE_DISTANCE * float_limits(dtype)[0], 0.125 / values.shape[-1])
    return np.asarray(1 + ranks * step)
