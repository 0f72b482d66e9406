"""Making a failing case smaller while it stays valid and fails in the same way.

The passes run in order: sizes, choices (optional tensors, strides, layouts, dtypes, parameters),
then values. Sizes and choices repeat until neither gains anything or the time is up. Every step
that is kept has failed with the original's cause.
"""

import re
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opcase.case.plan import Plan
from opcase.case.tensors import other_inputs
from opcase.case.writer import MOST_INLINE
from opcase.engine.subject import Subject
from opcase.engine.weak import reasons_of
from opcase.errors import CaseError
from opcase.ops.dtypes import INTEGERS, narrowed, same_bits, widened
from opcase.ops.registry import REFERENCE
from opcase.options import Options
from opcase.records import Result, Test
from opcase.workflows.indices import Indices
from opcase.workflows.recipe import Recipe, with_styled_strides

_SCANNED_SIZES = 70
_SEEDS = 3
# Above these numbers of elements, other seeds and cropped values cost too much to try.
_MOST_REDRAWN, _MOST_CROPPED = 20_000, 1 << 22

# A size symbol, with the index of an entry if it stands for several axes.
Size = tuple[str, int | None]


class OutOfTime(Exception):
    pass


def manner(result: Result) -> tuple[str, str]:
    """What must stay the same for a failure to count as the same one."""
    detail = re.search(r"raised (\w+)|(SIG[A-Z]+)|(BAD_PARAM|NOT_SUPPORTED)|$", result.message)
    return result.cause, detail[0] if detail and result.cause != "values" else ""


def fails_alike(result: Result, original: Result) -> bool:
    """A failure of the first call is easier to read, so it may not turn into one of a rerun."""
    is_alike = result.status == "failed" and manner(result) == manner(original)
    return is_alike and _on_rerun(result) <= _on_rerun(original)


def _on_rerun(result: Result) -> bool:
    return " on the rerun " in result.message.partition("\n")[0]


class Shrinker:
    def __init__(
        self,
        recipe: Recipe,
        failure: Result,
        run: Callable[[Test], Result],
        options: Options,
        progress: Callable[[Plan], None],
    ) -> None:
        assert recipe.plan is not None
        # Every step that was kept, the latest last.
        self.history = [recipe]
        self.deadline, self.runs = float("inf"), 0
        self._failure, self._run, self._options, self._progress = failure, run, options, progress
        self._fault = _fault_kind(recipe.plan)
        self._outcomes: dict[int, bool | None] = {}
        self._indices = Indices(recipe, options)

    @property
    def best(self) -> Recipe:
        return self.history[-1]

    @property
    def plan(self) -> Plan:
        assert self.best.plan is not None
        return self.best.plan

    def fails(self, recipe: Recipe) -> bool | None:
        """False if it passes; None if it is invalid, skipped, or fails in another way."""
        plan = recipe.plan
        if (
            plan is None
            or _fault_kind(plan) != self._fault
            or plan.elements > 2 * self.plan.elements + 64
        ):
            return None
        try:
            # As it would be written, since a rerun treats stated and drawn values differently.
            test = recipe.frozen(self._options).test(plan, self._failure.backend)
        except Exception:  # the op has no data for these sizes
            return None
        if (key := hash(test.content)) not in self._outcomes:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            self._outcomes[key] = self._outcome(test, plan)
        return self._outcomes[key]

    def _outcome(self, test: Test, plan: Plan) -> bool | None:
        # Only the reference can tell whether values still deserve a refusal.
        by_values = plan.draft.node.HasField("expect_error") and not plan.fault
        if by_values and self._run(test._replace(backend=REFERENCE)).status != "passed":
            return None
        self.runs += 1
        result = self._run(test)
        if result.status == "passed":
            return False
        return fails_alike(result, self._failure) or None

    def _keep(self, recipe: Recipe, *, redraw: bool = True) -> bool:
        for filled in self._fillings(recipe) if redraw else [recipe]:
            if filled.plan and filled.plan.elements <= self.plan.elements and self.fails(filled):
                if filled.plan.elements < self.plan.elements:
                    self._progress(filled.plan)
                self.history.append(filled)
                return True
        return False

    def _fillings(self, recipe: Recipe) -> Iterator[Recipe]:
        """The values cropped; then with what the op supplies redrawn, as cropping may spoil it."""
        yield from self._indices.fitted(self.best, recipe)
        yield from _redrawn(recipe, [name for name in recipe.fixed if name in recipe.op.data])

    def shrink(self) -> None:
        if (styled := with_styled_strides(self.best, self.plan)) is not self.best:
            self._keep(styled)
        self._start_with_the_failing_data()
        for thorough in (False, True):
            while True:
                steps = len(self.history)
                for size in self._sizes():
                    self._lower(size, thorough)
                    while any(self._keep(p, redraw=False) for p in self._parts(size, thorough)):
                        pass
                while any(self._keep(simpler) for _, simpler in self._simpler_choices()):
                    pass
                if len(self.history) == steps:
                    break

    def _start_with_the_failing_data(self) -> None:
        """Where only the rerun's data fails, that data becomes the case's own."""
        if not (_on_rerun(self._failure) and "with other data" in self._failure.message):
            return
        plan, options = self.plan, self._options
        other = self.best.fixing(plan, other_inputs(plan, self.best.inputs(plan, options), options))
        result = self._run(other.test(plan, self._failure.backend))
        if fails_alike(result, self._failure) and not _on_rerun(result):
            self.history.append(other)
            self._failure = result

    def _sizes(self) -> list[Size]:
        sizes: list[Size] = []
        for name in (*self.best.op.symbols, *self.best.op.params):
            value = self.best.draft.values.get(name)
            if isinstance(value, tuple):
                sizes += [(name, index) for index, entry in enumerate(value) if type(entry) is int]
            elif type(value) is int:
                sizes.append((name, None))
        return sorted(sizes, key=self._value_of, reverse=True)

    def _value_of(self, size: Size) -> int:
        value = self.best.draft.values[size[0]]
        return int(value if size[1] is None else value[size[1]])

    def _resized(self, size: Size, to: int) -> Recipe:
        name, index = size
        old = self.best.draft.values[name]
        return self.best.with_values(
            {name: to if index is None else (*old[:index], to, *old[index + 1 :])}
        )

    def _lower(self, size: Size, thorough: bool) -> None:
        """Smallest first, since a failure need not be monotonic and a pass is cheap."""
        now = self._value_of(size)
        near_powers = {(1 << power) + 1 for power in range(now.bit_length())}
        tried = {1, 2, now // 2, *near_powers}
        if thorough:
            tried |= {
                *range(_SCANNED_SIZES),
                *(now - (now >> shift) for shift in range(1, now.bit_length())),
            }
        any(self._keep(self._resized(size, to)) for to in sorted(tried) if to < now)

    def _parts(self, size: Size, thorough: bool) -> Iterator[Recipe]:
        """The present values with either end of an axis cut off, in case one value is the cause."""
        op, plan, now = self.best.op, self.plan, self._value_of(size)
        if size[0] not in op.symbols or plan.fault or plan.elements > _MOST_CROPPED or now < 2:
            return
        inputs = self.best.inputs(plan, self._options)
        free = {n: x for n, x in inputs.items() if not op.derives(n) and n not in op.dims_of}
        floats = {name: free[name] for name in self._free_floats()}
        for shift in range(1, now.bit_length() if thorough else 2):
            smaller = self._resized(size, now - (now >> shift))
            for own in [free] + [floats] * (0 < len(floats) < len(free)):
                whole, cut = self.best.fixing(plan, own), smaller.fixing(plan, own)
                for part in (cut, cut.keeping_last(own)):
                    yield from self._indices.fitted(whole, part)

    def _free_floats(self) -> list[str]:
        """The float inputs that the op does not derive from others."""
        op = self.best.op
        return [
            name
            for name, tensor in self.plan.inputs.items()
            if tensor.size and tensor.dtype not in INTEGERS and not op.derives(name)
        ]

    def _simpler_choices(self) -> Iterator[tuple[str, Recipe]]:
        """Each with what the failure would be said to need, should it pass."""
        best, plan, op = self.best, self.plan, self.best.op
        for name, tensor in (plan.inputs | plan.outputs).items():
            if op.tensors[name].optional:
                yield name, best.with_tensors([name], present=False)
            if best.draft.tensors[name].strides:
                yield f"strides on {name}", best.with_tensors([name], strides=None)
            shape = best.draft.tensors[name].shape
            if shape and max(shape) > 1:
                yield "", best.with_tensors([name], shape=(1,) * len(shape))
            kin = [other for other in op.layouts if op.layout_leaders.get(other, other) == name]
            for names in ([name], kin) if name in op.layouts else ():
                simpler = best.with_tensors(names, layout=None)
                if simpler.plan and (simpler.plan.spec[name] or tensor).layout != tensor.layout:
                    yield f"{name} in {tensor.layout}", simpler
        for variable, choices in op.dtypes.items():
            if best.draft.values.get(variable) not in (None, choices[0]):
                yield "", best.with_values({variable: choices[0]})
        for name in op.params.keys() & best.draft.values.keys():
            yield f"{name}={plan.params[name]}", best.with_values({name: None})
        yield from (("", lower) for lower in self._lower_ranks())

    def _lower_ranks(self) -> Iterator[Recipe]:
        values, op = self.best.draft.values, self.best.op
        for star in sorted(op.stars & values.keys()):
            rank = len(values[star])
            alike = [name for name, v in values.items() if isinstance(v, tuple) and len(v) == rank]
            for axis in range(rank):
                for names in ([star], alike):
                    fewer = {name: values[name][:axis] + values[name][axis + 1 :] for name in names}
                    reset: dict[str, Any] = dict.fromkeys(op.params.keys() & op.defaults.keys())
                    yield self.best.with_values(reset | fewer).with_tensors(op.layouts, layout=None)

    def simplify_values(self) -> None:
        if self.plan.fault:
            return
        if self.plan.elements > MOST_INLINE:  # a seed is shorter than so many values
            if self.best.fixed:
                any(self._keep(r, redraw=False) for r in _redrawn(self.best, self.best.fixed))
            return
        op = self.best.op
        for name in self._free_floats():
            values = self.best.inputs(self.plan, self._options)[name]
            wide = widened(values)
            simpler = [np.round(wide, digits) for digits in (0, 1, 2)]
            # Zeros may be outside the domain of an input whose data the op supplies.
            for option in [np.zeros_like(wide)] * (name not in op.data) + simpler:
                rounded = narrowed(np.asarray(option + 0.0), self.plan.inputs[name].dtype)
                candidate = self.best.fixing(self.plan, {name: rounded})
                if same_bits(rounded, values) or (
                    self._weakness(candidate) <= self._weakness(self.best)
                    and self._keep(candidate, redraw=False)
                ):
                    break

    def _weakness(self, recipe: Recipe) -> float:
        """Simpler values must not leave a case that could hardly fail once the bug is fixed."""
        try:
            subject = Subject(
                self.plan, Path(), self._options, recipe.inputs(self.plan, self._options)
            )
            non_finite = sum(int(np.sum(~np.isfinite(x))) for x in subject.oracle.expected.values())
            return non_finite + len(reasons_of(subject) or ())
        except CaseError:
            return float("inf")

    def lessons(self) -> Iterator[str]:
        """What the failure needs, as far as one change at a time shows."""
        others = _redrawn(self.best, self.best.fixed)
        if self.plan.fault or all(self.fails(other) is not False for other in others):
            yield from self._needs()
        else:
            yield "some data of these sizes passes"
            yield from (f"with this data, {need}" for need in self._needs())

    def _needs(self) -> Iterator[str]:
        op, plan = self.best.op, self.plan
        for size in self._sizes():
            now = self._value_of(size)
            label = size[0] + ("" if size[1] is None else f"[{size[1]}]")
            other = now - 1 if now else 1
            if (
                now != 1
                and size[0] in op.symbols
                and self._always_passes(self._resized(size, other))
            ):
                yield f"passes at {label}={other}, fails at {label}={now}"
        for variable, choices in op.dtypes.items():
            users = [name for name in plan.inputs if op.inputs[name].dtype == variable]
            others = [
                self.best.with_values({variable: c}) for c in choices if c != plan.scope[variable]
            ]
            if users and others and all(map(self._always_passes, others)):
                yield f"only with {plan.scope[variable]} ({', '.join(users)})"
        needs = (
            need
            for need, simpler in self._simpler_choices()
            if need and self._always_passes(simpler)
        )
        yield from (f"only with {need}" for need in dict.fromkeys(needs))

    def _always_passes(self, recipe: Recipe) -> bool:
        outcomes = {self.fails(filled) for filled in self._fillings(recipe)}
        return False in outcomes and True not in outcomes


def _redrawn(recipe: Recipe, names: Collection[str]) -> Iterator[Recipe]:
    """With other seeds, and these inputs no longer fixed."""
    fixed = {name: x for name, x in recipe.fixed.items() if name not in names}
    small = recipe.plan is not None and recipe.plan.elements < _MOST_REDRAWN
    for step in range(_SEEDS if small else 1):
        yield replace(recipe, fixed=fixed).with_seed(recipe.draft.seed + step)


def _fault_kind(plan: Plan) -> str:
    """The signature's objection, without its numbers."""
    return "" if plan.fault is None else re.sub(r"-?\d+", "", str(plan.fault))
