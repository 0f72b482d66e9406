"""Random valid cases of an op, drawn from its signature with a taste for edges."""

import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from opcase import schema
from opcase.arrays.dtypes import INTEGERS, narrowed, widened
from opcase.arrays.rng import Rng
from opcase.case.draft import Draft
from opcase.case.plan import Plan
from opcase.case.recipe import Recipe
from opcase.errors import Refusal
from opcase.ops.expression import conjuncts
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op
from opcase.ops.params import Param
from opcase.ops.reference import run_reference
from opcase.options import Options

_SMALL = (0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6)
_NEAR_POWERS = (7, 8, 9, 15, 16, 17, 31, 32, 33, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1025)
_BUDGETS = (1 << 9, 1 << 11, 1 << 13, 1 << 13, 1 << 16)
# How often a change is drawn again, if it leaves the call invalid or too large.
_TRIES = 3
# The search for a call that the kernel declares: its steps, and the largest call that it accepts.
_TRIES_TO_GET_INSIDE = 4000
_MOST_AT_START = 1 << 20
# An accumulator that is too narrow shows only in a long sum, so a share of the draws has one.
_LONG = (1031, 2053, 4099, 4099)
_LONG_SHARE = 0.08
_LONG_BUDGET = 1 << 17

Change = Callable[[Recipe], Recipe]


class Draws:
    """A stream of calls for one kernel. `start` is the plain call that each is changed from."""

    def __init__(self, op: Op, kernel: Kernel, seed: int, options: Options) -> None:
        self._op, self._kernel, self._options = op, kernel, options
        self._random = random.Random(f"{seed} {op.name}")
        # Sizes that the kernel's own declaration speaks of, and their neighbours.
        numbers = [int(n) for n in re.findall(r"(?<![\w.])\d{1,6}(?![\w.])", kernel.where)]
        self._named_sizes = [
            size for n in numbers if n > 1 for size in (n, n, n - 1, n + 1, 2 * n, 3 * n)
        ]
        self.start = Recipe(Draft(op, schema.node_class()()))
        if self.start.plan and self._is_outside(self.start.plan):
            self.start = self._as_declared(self.start, itemgetter(0))
        if self.start.plan and self._is_outside(self.start.plan):
            self.start = self._inside() or self.start

    def _as_declared(self, recipe: Recipe, pick: Callable[[Sequence[Any]], Any]) -> Recipe:
        """With dtypes, parameters and layouts from those that the kernel lists."""
        op, kernel = self._op, self._kernel
        values = {name: pick(list(choices)) for name, choices in kernel.params.items()}
        for variable, dtypes in op.dtypes.items():
            users = [name for name, declared in op.tensors.items() if declared.dtype == variable]
            fitting = [d for d in dtypes if all(kernel.takes_dtype(name, d) for name in users)]
            values[variable] = pick(fitting or dtypes)
        recipe = recipe.with_values(values)
        for name, tags in op.layouts.items():
            if fitting := [tag for tag in tags if tag in kernel.layouts]:
                recipe = recipe.with_tensors([name], layout=pick(fitting))
        return recipe

    def _is_outside(self, plan: Plan) -> bool:
        return bool(self._kernel.rules_out(plan.spec, plan.scope))

    def _inside(self) -> Recipe | None:
        """A call that the kernel declares, reached by meeting one of its terms after another."""
        kernel, pick = self._kernel, self._random.choice
        terms = [replace(kernel, where=term) for term in ("", *conjuncts(kernel.where))]

        def distance(recipe: Recipe) -> float:
            plan = recipe.plan
            if plan is None or plan.fault or plan.elements > _MOST_AT_START:
                return math.inf
            if not all(tensor.size for tensor in plan.buffers.values()):
                return math.inf
            # A term may count on those before it, so it is tried only once they hold.
            broken = (i for i, term in enumerate(terms) if term.rules_out(plan.spec, plan.scope))
            return len(terms) - next(broken, len(terms))

        recipe = self.start
        for _ in range(_TRIES_TO_GET_INSIDE):
            if self._random.random() < 0.25:
                changed = self._as_declared(recipe, pick)
            else:
                changes = list(self._changes())
                changed = pick(changes)(recipe) if changes else recipe
            now, before = distance(changed), distance(recipe)
            if not now:
                return changed
            # A step that gains nothing is seldom taken, or the call would wander far from plain.
            if now < before or (now == before and self._random.random() < 0.02):
                recipe = changed
        return None

    def draw(self) -> Recipe:
        """A plain call that the kernel takes, changed a choice at a time while it stays valid."""
        recipe = self.start.with_seed(self._random.randrange(1, 1 << 31))
        budget, changes = self._random.choice(_BUDGETS), list(self._changes())
        self._random.shuffle(changes)
        if self._op.symbols and self._random.random() < _LONG_SHARE:
            changes.append(self._lengthened)
        for change in changes:
            most = _LONG_BUDGET if change == self._lengthened else budget
            for _ in range(_TRIES):
                changed = change(recipe)
                if self._is_no_worse(changed.plan, recipe.plan, most):
                    recipe = changed
                    break
        return self._with_hard_values(recipe)

    def _lengthened(self, recipe: Recipe) -> Recipe:
        name, size = self._random.choice(self._op.symbols), self._random.choice(_LONG)
        if name not in self._op.stars:
            return recipe.with_values({name: size})
        axes = list(recipe.plan.scope[name] if recipe.plan else ()) or [size]
        axes[self._random.randrange(len(axes))] = size
        return recipe.with_values({name: tuple(axes)})

    def _is_no_worse(self, new: Plan | None, old: Plan | None, budget: int) -> bool:
        if new is None or new.fault:
            return False
        if old is None or old.fault:
            return True
        fits = new.elements <= max(budget, old.elements)
        return fits and self._is_outside(new) <= self._is_outside(old)

    def _changes(self) -> Iterator[Change]:
        """Some of all that can change, each with a chance that suits how much it matters."""
        op, pick, chance = self._op, self._random.choice, self._random.random
        for variable, dtypes in op.dtypes.items():
            if chance() < 0.75:
                yield _value_change(variable, partial(self._any_of, dtypes))
        for name in op.symbols:
            if name in op.stars:
                for _ in range(self._random.randrange(3)):
                    yield _value_change(name, self._other_axes)
            if chance() < 0.9:
                yield _value_change(
                    name, self._other_axes if name in op.stars else self._other_size
                )
        for name, param in op.params.items():
            if chance() < (0.5 if name in op.keywords else 0.25):
                yield _value_change(name, partial(self._other_param, param))

        def fact(name: str, field: str, choices: tuple[Any, ...]) -> Change:
            return lambda recipe: recipe.with_tensors([name], **{field: pick(choices)})

        strided = chance() < 0.25
        for name, declared in op.tensors.items():
            if declared.optional and chance() < 0.65:
                yield fact(name, "present", (True,))
            if name in op.layouts and chance() < (0.15 if name in op.layout_leaders else 0.7):
                yield fact(name, "layout", op.layouts[name])
            if strided and chance() < 0.6:
                yield fact(name, "strides", ("padded", "transposed"))

    def _any_of(self, choices: Sequence[Any], now: Any) -> Any:
        return self._random.choice(choices)

    def _other_size(self, now: int | None) -> int:
        if self._named_sizes and self._random.random() < 0.3:
            return self._random.choice(self._named_sizes)
        is_switch = now in (0, 1) and self._random.random() < 0.7
        sizes = _SMALL if self._random.random() < 0.5 else _NEAR_POWERS
        return self._random.choice((0, 1) if is_switch else sizes)

    def _other_axes(self, now: tuple[int, ...] | None) -> tuple[int, ...]:
        axes, chance = list(now or ()), self._random.random()
        if chance < 0.15 and axes:
            axes.pop(self._random.randrange(len(axes)))
        elif chance < 0.3 or not axes:
            axes.insert(0, self._other_size(None))
        else:
            axes[self._random.randrange(len(axes))] = self._other_size(None)
        return tuple(axes)

    def _other_param(self, param: Param, now: Any) -> Any:
        if not param.is_list:
            return self._other_item(param, now)
        pick = self._random.choice
        length = len(now) if now and self._random.random() < 0.8 else pick((1, 2, 2, 3, 4, 4, 6))
        if param.kind is int and self._random.random() < 0.8:
            # A list without a 0, such as strides, may well not take one.
            small = (1, 1, 2, 3) if now and 0 not in now else (0, 1, 2)
            return tuple(pick(small) for _ in range(length))
        return tuple(self._other_item(param, None) for _ in range(length))

    def _other_item(self, param: Param, now: Any) -> Any:
        pick = self._random.choice
        if param.choices or param.kind is bool:
            return pick(param.choices or (False, True))
        if param.kind is int:
            return pick((-2, -1, 0, 1, 1, 2, 2, 3, 4, self._other_size(None)))
        if param.kind is float:
            value = pick((0.5, 2, 0.9, 100)) * now if now else pick((0.125, 0.5, 1))
            return float(np.float32(value))
        return now

    def _with_hard_values(self, recipe: Recipe) -> Recipe:
        """Other scales and signs where the op leaves the data open, and its special values."""
        plan, op = recipe.plan, self._op
        if plan is None or plan.fault or self._random.random() < 0.5:
            return recipe
        changed, rng = {}, Rng("hard values", recipe.draft.seed)
        one_sign = self._random.random() < 0.3
        for name, usual in recipe.inputs(plan, self._options).items():
            is_open = name not in op.data and plan.inputs[name].dtype not in INTEGERS
            specials = list(op.special.get(name, ()))
            if is_open:
                specials.append(0.0)
            if not specials or self._random.random() < 0.3:
                continue
            values = widened(usual)
            if is_open:
                values = np.abs(values) if one_sign else values
                values = values * self._random.choice((1, 1, 2.0**-8, 8, 100))
            share = self._random.choice((0, min(2 / max(values.size, 1), 0.5), 0.02, 0.1, 0.3))
            values = np.where(
                rng.uniform(0, 1, values.shape) < share, self._random.choice(specials), values
            )
            changed[name] = narrowed(values, plan.inputs[name].dtype)
        hard = recipe.fixing(plan, changed)
        if not any(plan.inputs[name].dtype in INTEGERS for name in changed):
            return hard
        try:
            inputs = {name: widened(x) for name, x in hard.inputs(plan, self._options).items()}
            run_reference(op, plan.spec, plan.params, inputs)
        except Refusal as refusal:  # an index out of range, which a kernel with guards must refuse
            verdict = schema.node_class()(expect_error={"status": refusal.status})
            refused = replace(hard, draft=replace(hard.draft, node=verdict), verdict=verdict)
            return refused if self._kernel.guards else recipe
        return hard


def _value_change(name: str, choose: Callable[[Any], Any]) -> Change:
    """`choose` gets the present value, and gives the new one."""

    def change(recipe: Recipe) -> Recipe:
        now = recipe.plan.scope.get(name) if recipe.plan else None
        return recipe.with_values({name: choose(now)})

    return change
