"""The calls that both an op and a kernel take, and ways to move among them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from opcase.arrays.dtypes import INTEGERS
from opcase.case.recipe import Recipe
from opcase.generate.choices import Size, axes_of, other_values, with_sizes
from opcase.ops.hook import Hook
from opcase.ops.kernel import Kernel
from opcase.options import Options

# The other axes shrink to each size for as long as the call has more than so many elements.
_SMALL_SIZES = {2: 1 << 16, 1: 1 << 19}
# A row does not stop at 2: among many pairs some are nearly equal, which would test large offsets.
_SMALL_ROWS = {5: 1 << 16, 1: 1 << 20}
# A kernel may take only multiples of its tile.
_MULTIPLES = (1, 8, 64, 1024)
_MOST_VALUES_OF_A_FACTOR = 8
# A packed axis can grow only by whole bytes.
_STEPS = (1, 4)


@dataclass(frozen=True)
class Variation:
    """One derived test."""

    name: str
    # Completes "derived from the signature, with ...".
    words: str
    recipe: Recipe
    # What a kernel lists as `unsupported` to be spared it.
    feature: str = ""
    # Puts special values in the inputs. It is not called until the test runs.
    design: Callable[[Recipe], Recipe] | None = None
    # The sizes that were made large, by which its cost is estimated.
    large: Sequence[Size] = ()
    # Whether the reference may give NaN, and whether every output must fit its type.
    may_give_nan: bool = False
    must_fit: bool = False


class Choice(NamedTuple):
    """One value of a dtype variable or a parameter, a layout, or an optional tensor's presence."""

    words: str
    apply: Callable[[Recipe], Recipe]


class Space:
    """`start` is a small, plain call."""

    def __init__(self, kernel: Kernel, start: Recipe, options: Options) -> None:
        self.op, self.kernel, self.options = kernel.op, kernel, options
        # A size whose default follows another is left to do so. The rest are pinned.
        fixed = [n for n in self.op.symbols if not isinstance(self.op.defaults.get(n), Hook)]
        plan = start.plan
        self.start = (
            start.with_values({name: plan.scope[name] for name in fixed}) if plan else start
        )

    def admits(self, recipe: Recipe) -> bool:
        """Whether a call is valid, has elements, and is one that the kernel declares."""
        plan = recipe.plan
        if plan is None or plan.fault or self.kernel.cannot_be_given(plan):
            return False
        if not all(tensor.size for tensor in plan.buffers.values()):
            return False
        return not self.kernel.rules_out(plan.spec, plan.scope)

    @cached_property
    def full(self) -> Recipe:
        """The start, with every optional tensor that it can have."""
        recipe = self.start
        for name, declared in self.op.tensors.items():
            if declared.optional and self.admits(more := recipe.with_tensors([name], present=True)):
                recipe = more
        return recipe

    def in_every_dtype(self, recipe: Recipe) -> dict[str, Recipe]:
        """By the value of the op's main dtype variable, which may be none."""
        floats = (v for v, choices in self.op.dtypes.items() if not INTEGERS.issuperset(choices))
        variable = next(floats, next(iter(self.op.dtypes), ""))
        typed = {d: recipe.with_values({variable: d}) for d in self.op.dtypes.get(variable, ())}
        return {dtype: each for dtype, each in typed.items() if self.admits(each)} or {"": recipe}

    def at_least(self, recipe: Recipe, sizes: Mapping[Size, int]) -> Recipe | None:
        """With these sizes, or the next ones that the kernel takes."""
        for multiple in _MULTIPLES:
            rounded = {axis: size + -size % multiple for axis, size in sizes.items()}
            if found := self.resized(recipe, rounded):
                return found
        return self.resized(recipe, {axis: 1 << size.bit_length() for axis, size in sizes.items()})

    def resized(self, recipe: Recipe, sizes: Mapping[Size, int]) -> Recipe | None:
        """With these sizes. Another follows if a rule demands it, and the rest are kept small."""
        plan, largest = recipe.valid_plan, max(sizes.values())
        others = [axis for axis in axes_of(plan) if axis not in sizes]
        followers = ({other: size} for other in others for size in (largest, 1))
        for follower in itertools.chain([{}], followers):
            changed = recipe.with_values(with_sizes(plan.scope, {**sizes, **follower}))
            if self.admits(changed) and self._has(changed, sizes):
                return self._lightened(changed, [o for o in others if o not in follower])
        return None

    def _has(self, recipe: Recipe, sizes: Mapping[Size, int]) -> bool:
        return all(axis.of(recipe.valid_plan.scope) == size for axis, size in sizes.items())

    def _lightened(self, recipe: Recipe, others: list[Size]) -> Recipe:
        """Shrinks the longest of the other axes first, and rows last."""
        scope = recipe.valid_plan.scope
        others = sorted(others, key=lambda axis: (axis in self._rows, -axis.of(scope)))
        for step, row_step in zip(_SMALL_SIZES.items(), _SMALL_ROWS.items(), strict=True):
            for axis in others:
                size, most = row_step if axis in self._rows else step
                if recipe.valid_plan.elements > most:
                    recipe = self._shrunk(recipe, axis, size)
        return recipe

    def _shrunk(self, recipe: Recipe, axis: Size, size: int) -> Recipe:
        plan = recipe.valid_plan
        lighter = recipe.with_values(axis.set_to(size, plan.scope))
        is_lighter = self.admits(lighter) and lighter.valid_plan.elements < plan.elements
        return lighter if is_lighter else recipe

    @cached_property
    def _rows(self) -> list[Size]:
        """The sizes behind the last axis of the first input."""
        first = next(iter(self.start.valid_plan.inputs), None)
        return self.axes_behind(self.start, first, slice(-1, None)) if first else []

    def axes_behind(self, recipe: Recipe, tensor: str, dims: slice) -> list[Size]:
        """The sizes that make those dims of a tensor, in logical order."""
        plan, found = recipe.valid_plan, []
        for axis in axes_of(plan):
            steps = (axis.set_to(axis.of(plan.scope) + step, plan.scope) for step in _STEPS)
            grown = next(filter(None, (recipe.with_values(step).plan for step in steps)), None)
            before, after = plan.spec[tensor], grown and grown.spec[tensor]
            if before and after and before.logical_shape[dims] != after.logical_shape[dims]:
                found.append(axis)
        return found

    @cached_property
    def factors(self) -> list[list[Choice]]:
        """For each thing that can be chosen, its values other than the start's."""
        found = [self._valid_alone(list(choices)) for choices in self._candidates()]
        return [choices for choices in found if choices]

    def _valid_alone(self, choices: list[Choice]) -> list[Choice]:
        bases = (self.start, self.full)
        valid = [each for each in choices if any(self.admits(each.apply(b)) for b in bases)]
        return valid[:_MOST_VALUES_OF_A_FACTOR]

    def _candidates(self) -> Iterator[Iterator[Choice]]:
        op, plan = self.op, self.start.valid_plan
        for variable, dtypes in op.dtypes.items():
            yield (_value(variable, dtype) for dtype in dtypes if dtype != plan.scope[variable])
        conditions = {n for t in op.tensors.values() if t.condition for n in t.condition.names}
        for name, param in op.params.items():
            # A hint with many choices, such as a dtype to compute in, has few that make sense.
            is_switch = param.kind is bool or 0 < len(param.choices) <= _MOST_VALUES_OF_A_FACTOR
            is_seen = is_switch and name in (*self.kernel.keywords, *conditions)
            if is_seen or name in op.keywords:
                yield (_value(name, value) for value in other_values(param, plan.params[name]))
        for name, declared in op.tensors.items():
            tensor = plan.spec[name]
            if declared.optional and not tensor:
                yield iter([_fact(f"{name} present", name, present=True)])
            if tensor and name in op.layouts and name not in op.layout_leaders:
                others = (layout for layout in op.layouts[name] if layout != tensor.layout)
                yield (_fact(f"{name} in {layout}", name, layout=layout) for layout in others)


def _value(name: str, value: Any) -> Choice:
    return Choice(f"{name}={value}", lambda recipe: recipe.with_values({name: value}))


def _fact(words: str, tensor: str, **facts: Any) -> Choice:
    return Choice(words, lambda recipe: recipe.with_tensors([tensor], **facts))
