"""The cases that are one step simpler than a given one. Nothing here runs a kernel."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opcase.arrays.dtypes import INTEGERS, narrowed, same_bits, widened
from opcase.case.plan import Plan
from opcase.case.recipe import Recipe
from opcase.commands.search.indices import Indices
from opcase.generate.choices import Size, sizes_in
from opcase.options import Options

_SCANNED_SIZES = 70
_SEEDS = 3
# Above this many elements, other seeds cost too much to try.
_MOST_REDRAWN = 20_000
# And above this many, cropped values.
_MOST_CROPPED = 1 << 22


def sizes(recipe: Recipe) -> list[Size]:
    """The largest first."""
    values = recipe.draft.values
    found = sizes_in(values, (*recipe.op.symbols, *recipe.op.params))
    return sorted(found, key=lambda size: size.of(values), reverse=True)


def resized(recipe: Recipe, size: Size, to: int) -> Recipe:
    return recipe.with_values(size.set_to(to, recipe.draft.values))


def lowered(recipe: Recipe, size: Size, every_step: bool) -> Iterator[Recipe]:
    """Smallest first, since a failure need not be monotonic and a pass is cheap."""
    now = size.of(recipe.draft.values)
    tried = {1, 2, now // 2, *((1 << power) + 1 for power in range(now.bit_length()))}
    if every_step:
        tried |= {*range(_SCANNED_SIZES), *_shortened(now)}
    return (resized(recipe, size, to) for to in sorted(tried) if to < now)


def _shortened(length: int) -> list[int]:
    """Less a half, less a quarter, and so on down to less one."""
    return [length - (length >> shift) for shift in range(1, length.bit_length())]


def cropped(
    recipe: Recipe, size: Size, every_step: bool, indices: Indices, options: Options
) -> Iterator[Recipe]:
    """The present values with either end of an axis cut off, in case one value is the cause."""
    op, plan, now = recipe.op, recipe.valid_plan, size.of(recipe.draft.values)
    if size.name not in op.symbols or plan.fault or plan.elements > _MOST_CROPPED or now < 2:
        return
    inputs = recipe.inputs(plan, options)
    free = {n: x for n, x in inputs.items() if not op.derives(n) and n not in op.dims_of}
    floats = {name: inputs[name] for name in free_floats(plan)}
    kept = [free]
    if 0 < len(floats) < len(free):  # the integers may be invalid once they are cropped
        kept.append(floats)
    for length in _shortened(now) if every_step else _shortened(now)[:1]:
        for own in kept:
            whole, cut = recipe.fixing(plan, own), resized(recipe, size, length).fixing(plan, own)
            for part in (cut, cut.keeping_last(own)):
                yield from indices.fitted(whole, part)


def free_floats(plan: Plan) -> list[str]:
    """The float inputs that the op does not derive from others."""
    return [
        name
        for name, tensor in plan.inputs.items()
        if tensor.size and tensor.dtype not in INTEGERS and not plan.op.derives(name)
    ]


def redrawn(recipe: Recipe, names: Collection[str]) -> Iterator[Recipe]:
    """With other seeds, and these inputs no longer fixed."""
    fixed = {name: x for name, x in recipe.fixed.items() if name not in names}
    small = recipe.plan is not None and recipe.plan.elements < _MOST_REDRAWN
    for step in range(_SEEDS if small else 1):
        yield replace(recipe, fixed=fixed).with_seed(recipe.draft.seed + step)


def simpler_choices(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Each with what the failure would be said to need, should it pass."""
    plan, op = recipe.valid_plan, recipe.op
    for name, tensor in (plan.inputs | plan.outputs).items():
        if op.tensors[name].optional:
            yield name, recipe.with_tensors([name], present=False)
        if recipe.draft.tensors[name].strides:
            yield f"strides on {name}", recipe.with_tensors([name], strides=None)
        shape = recipe.draft.tensors[name].shape
        if shape and max(shape) > 1:
            yield "", recipe.with_tensors([name], shape=(1,) * len(shape))
        kin = [other for other in op.layouts if op.layout_leaders.get(other, other) == name]
        for names in ([name], kin) if name in op.layouts else ():
            simpler = recipe.with_tensors(names, layout=None)
            if simpler.plan and (simpler.plan.spec[name] or tensor).layout != tensor.layout:
                yield f"{name} in {tensor.layout}", simpler
    for variable, choices in op.dtypes.items():
        if recipe.draft.values.get(variable) not in (None, choices[0]):
            yield "", recipe.with_values({variable: choices[0]})
    for name in sorted(op.params.keys() & recipe.draft.values.keys()):
        yield f"{name}={plan.params[name]}", recipe.with_values({name: None})
    yield from (("", lower) for lower in _lower_ranks(recipe))


def _lower_ranks(recipe: Recipe) -> Iterator[Recipe]:
    values, op = recipe.draft.values, recipe.op
    for star in sorted(op.stars & values.keys()):
        rank = len(values[star])
        alike = [name for name, v in values.items() if isinstance(v, tuple) and len(v) == rank]
        for axis in range(rank):
            for names in ([star], alike):
                fewer = {name: values[name][:axis] + values[name][axis + 1 :] for name in names}
                reset: dict[str, Any] = dict.fromkeys(op.params.keys() & op.defaults.keys())
                yield recipe.with_values(reset | fewer).with_tensors(op.layouts, layout=None)


def simpler_values(recipe: Recipe, name: str, options: Options) -> Iterator[Recipe]:
    """An input as zeros, then with ever more digits, up to what it has already."""
    plan = recipe.valid_plan
    values = recipe.inputs(plan, options)[name]
    wide = widened(values)
    simpler = [np.round(wide, digits) for digits in (0, 1, 2)]
    # Zeros may be outside the domain of an input whose data the op supplies.
    if name not in recipe.op.data:
        simpler.insert(0, np.zeros_like(wide))
    for option in simpler:
        rounded = narrowed(np.asarray(option + 0.0), plan.inputs[name].dtype)
        if same_bits(rounded, values):
            return
        yield recipe.fixing(plan, {name: rounded})
