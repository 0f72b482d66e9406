"""The hard values and the layouts of the derived tests, for a call that has no signature."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from opcase.arrays.dtypes import DTYPES, INTEGERS, narrowed, widened
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.arrays.neutral import like, to_host
from opcase.arrays.resident import updated
from opcase.arrays.spec import as_stored, is_sparse
from opcase.generate import designs, placements
from opcase.generate.vary.change import Change, Values
from opcase.judge.problem import Problem
from opcase.judge.variations import Variant
from opcase.options import HOST

# Of a call with many inputs, the first few are varied.
_MOST_INPUTS = 6


def derived_variants(
    own: Problem,
    noise: Sequence[str],
    written: Collection[str],
    variant_of: Callable[[Sequence[Change]], Variant],
) -> Iterator[Variant]:
    """`noise` names the inputs that have no structure, and `written` those that a call changes."""
    noise = noise[:_MOST_INPUTS]
    for kind, words, changes in _hard_values(own, noise):
        yield variant_of([Change(kind, words, partial(_designed, own, changes), is_extreme=True)])
    yield from _non_finite(own, noise)
    if FRAMEWORKS[own.call.op.framework].sees_memory:
        yield from _layouts(own, [name for name in noise if name not in written])


def _non_finite(own: Problem, noise: Sequence[str]) -> Iterator[Variant]:
    """Not where values are ranked or compared, since right kernels place NaN in any way."""
    has_choices = any(tensor.dtype in INTEGERS for tensor in own.outputs.values())
    if own.call.op.gradients_of or has_choices or own.oracle.notes.has_free_order:
        return
    specs = own.call.inputs
    alike = dict.fromkeys(tuple(n for n in noise if specs[n] == specs[name]) for name in noise)
    for names in dict.fromkeys([*((name,) for name in noise), *alike]):
        for value, place in itertools.product((-math.inf, math.inf, math.nan), designs.PLACES):
            runs = dict.fromkeys(names, partial(designs.with_run, value, place))
            words = f"{value} as a {place} in every other row of {' and '.join(names)}"
            make = partial(_with, own, partial(_designed, own, runs), value)
            yield Variant("non-finite", words, make, is_non_finite=value != -math.inf)


def _hard_values(
    own: Problem, noise: Sequence[str]
) -> Iterator[tuple[str, str, Mapping[str, designs.Design]]]:
    for name in noise:
        for place in designs.PLACES:
            words = f"0 as a {place} in every other row of {name}"
            yield "small-values", words, {name: partial(designs.with_run, 0, place)}
        for words, design in designs.offsets(DTYPES[own.call.inputs[name].dtype].bits).items():
            yield "large-values", f"{name} {words}", {name: design}
        yield "close-rows", f"near ties in each row of {name}", {name: designs.nearly_tied}
    for words, changes in designs.opposite_offsets(noise).items():
        yield "large-values", words, changes


def _designed(own: Problem, changes: Mapping[str, designs.Design], values: Values) -> Values:
    changed = {}
    for name, design in changes.items():
        dtype, old = own.call.inputs[name].dtype, widened(to_host(values[name]))
        changed[name] = like(narrowed(design(old, dtype).reshape(old.shape), dtype), values[name])
    return changed


def _with(own: Problem, apply: Callable[[Values], Values], value: float) -> Problem | None:
    """An infinity is tried only where the reference absorbs it, as a softmax does a mask."""
    other = own.with_inputs(updated(own.inputs, apply(own.oracle.inputs))).as_variant_of(own)
    if not other.is_valid:
        return None
    is_absorbed = all((x.real < math.inf).all() for x in other.expected().values())
    return other if is_absorbed or math.isnan(value) else None


def _layouts(own: Problem, names: Sequence[str]) -> Iterator[Variant]:
    call = own.call
    for name in names:
        for kind, how, strides in placements.views_of(call.inputs[name].shape):
            # Its gaps must take no memory, which they do along a long axis or on a device.
            is_light = own.device == HOST and is_sparse(replace(call.inputs[name], strides=strides))
            if kind != "long-strides" or is_light:
                words = f"{name} {how}, by the strides {list(strides)}"
                yield Variant(kind, words, partial(_strided, own, name, strides))
    for first, second in itertools.combinations(names, 2):
        if call.inputs[first] == call.inputs[second]:
            words = f"{first} and {second} on one buffer"
            yield Variant("shared-inputs", words, partial(_shared, own, first, second))


def _strided(own: Problem, name: str, strides: tuple[int, ...]) -> Problem | None:
    tensor = replace(own.call.inputs[name], strides=strides)
    values = as_stored(tensor, own.inputs[name]) if 0 in strides else own.inputs[name]
    changed = {name: like(values, own.oracle.inputs[name])}
    return _laid_out(own, changed, spec=own.call.spec | {name: tensor})


def _shared(own: Problem, first: str, second: str) -> Problem | None:
    return _laid_out(own, {second: own.oracle.inputs[first]}, shared_inputs={second: first})


def _laid_out(own: Problem, changed: Values, **facts: Any) -> Problem | None:
    """The call in another layout. It counts as extreme, since repeated rows or inputs cancel."""
    other = replace(own.with_inputs(updated(own.inputs, changed)), call=replace(own.call, **facts))
    other = other.as_variant_of(own, is_extreme=True)
    return other if other.may_stand_in_for(own) else None
