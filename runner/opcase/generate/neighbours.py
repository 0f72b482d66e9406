"""Calls that a cache with too short a key would take for a given one."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opcase import schema
from opcase.case.draft import UNSTATED, Draft
from opcase.case.plan import Plan, make_plan
from opcase.case.tensors import make_inputs
from opcase.faults import IfValid
from opcase.generate.choices import Size, axes_of, by_turns, other_values, with_sizes
from opcase.judge.problem import Problem
from opcase.judge.variations import Neighbour
from opcase.ops.call import Call
from opcase.ops.kernel import Kernel
from opcase.ops.reference import Tensors
from opcase.options import Options

# Planning a call costs as much as running a small one, so the search for each kind is short.
_MOST_TRIED = 8
# Odd, and so seldom the ratio of two sizes in a sweep, which a cache would have seen.
_GROWTH = 3
# A call of the same size may cost far more, as a long filter does with padding. This much is fine.
_LITTLE_WORK = 10**7


def neighbours(
    plan: Plan, problem: Problem, options: Options, kernel: Kernel, lot: int
) -> Iterator[Neighbour]:
    """By turns: the same volume in another shape, another parameter, another layout."""
    if not plan.elements or _has_own_indices(plan):
        return
    base, maker = _by_symbols(plan), _Maker(plan, problem, options, kernel)
    first_kind, lot = lot % 3, lot // 3
    kinds = [
        _reshaped(plan, base, lot),
        _with_other_param(plan, base, kernel, lot),
        _relaid(plan, base, lot),
    ]
    yield from by_turns(map(maker.neighbours, _rotated(kinds, first_kind)))


def _has_own_indices(plan: Plan) -> bool:
    """Integers that only the case knows how to make, and that other sizes might not allow."""
    op = plan.op
    return any(
        tensor.dtype in ("int32", "int64", "uint32", "uint64")
        and plan.draft.tensors.get(name, UNSTATED).source
        and name not in (*op.data, *op.dims_of)
        for name, tensor in plan.inputs.items()
    )


def _by_symbols(plan: Plan) -> Draft:
    op = plan.op
    values = {name: plan.scope[name] for name in (*op.symbols, *op.dtypes, *op.params)}
    draft = Draft(op, schema.node_class()(), values=values)
    for name, tensor in plan.spec.items():
        if op.tensors[name].optional:
            draft.change(name, present=tensor is not None)
        if tensor and name in op.layouts:
            draft.change(name, layout=tensor.layout)
    return draft


class _Maker(NamedTuple):
    """Turns drafts into problems, where they are valid."""

    plan: Plan
    own: Problem
    options: Options
    kernel: Kernel

    def neighbours(self, drafts: Iterator[tuple[Draft, str]]) -> Iterator[Neighbour]:
        for draft, change in itertools.islice(drafts, _MOST_TRIED):
            if other := self._problem(draft, 2):
                difference = change or _shapes(other.call, self.plan)
                yield _Drafted(other, difference, self, draft, change)

    def _problem(self, draft: Draft, most_growth: int) -> Problem | None:
        plan = self.plan
        with IfValid():
            other = make_plan(draft)
            if other.fault or not 0 < other.elements <= most_growth * plan.elements:
                return None
            if other.work() > max(_GROWTH * most_growth * plan.work(), _LITTLE_WORK):
                return None
            is_same = (other.spec, other.params) == (plan.spec, plan.params)
            if is_same or self.kernel.rules_out(other.spec, other.scope):
                return None
            values = make_inputs(other, self.options, _reused(plan, self.own.inputs, other))
            # It is held to no more than the case is.
            problem = replace(self.own, call=other, inputs=values, stored={})
            # A signature need not state every rule, and a kernel may crash on an invalid call.
            return problem if problem.may_stand_in_for(self.own) else None
        return None

    def enlarged(self, draft: Draft, change: str) -> tuple[Neighbour, Problem] | None:
        """Both calls grow in the same way, so that they stay as alike as they were."""
        own, axes = _by_symbols(self.plan), axes_of(self.plan)
        # A length of 1 is often a broadcast, so it is tried last.
        lengths = sorted({axis.of(own.values) for axis in axes}, key=lambda n: (n == 1, n))
        growths: list[Callable[[Draft], Draft]] = [
            partial(_grown_by_length, length=length) for length in lengths
        ]
        for grow in (*growths, _grown_in_front):
            if grow(draft).values == draft.values:
                continue
            other, same = (self._problem(grow(each), _GROWTH**3) for each in (draft, own))
            if other and same:
                return Neighbour(other, change or _shapes(other.call, same.call)), same
        return None


class _Drafted(Neighbour):
    """A neighbour that knows the draft that it was made from."""

    def __init__(
        self, problem: Problem, difference: str, maker: _Maker, draft: Draft, change: str
    ) -> None:
        super().__init__(problem, difference)
        self._maker, self._draft, self._change = maker, draft, change

    def at_other_sizes(self) -> tuple[Neighbour, Problem] | None:
        return self._maker.enlarged(self._draft, self._change)


def _grown_by_length(draft: Draft, length: int) -> Draft:
    axes = axes_of(make_plan(draft))
    return _grown(draft, [axis for axis in axes if axis.of(draft.values) == length])


def _grown_in_front(draft: Draft) -> Draft:
    return _grown(draft, axes_of(make_plan(draft))[:1])


def _grown(draft: Draft, axes: list[Size]) -> Draft:
    sizes = {axis: _GROWTH * axis.of(draft.values) for axis in axes}
    return _with(draft, with_sizes(draft.values, sizes))


def _reused(plan: Plan, inputs: Tensors, other: Plan) -> Tensors:
    """The case's own values where the op has none, since those are known to be valid."""
    return {
        name: np.resize(inputs[name], tensor.shape)
        for name, tensor in other.inputs.items()
        if name in inputs and inputs[name].size and plan.inputs[name].dtype == tensor.dtype
        if name not in (*plan.op.data, *plan.op.dims_of)
    }


def _shapes(other: Call, plan: Call) -> str:
    tensors = (other.inputs | other.outputs).items()
    changed = [(n, t) for n, t in tensors if t.shape != (plan.spec[n] or t).shape]
    return ", ".join(f"{name} of shape {list(tensor.shape)}" for name, tensor in changed)


def _rotated(items: list[Any], lot: int) -> list[Any]:
    """So that the tests of an op between them try all."""
    start = lot % max(len(items), 1)
    return items[start:] + items[:start]


def _with(base: Draft, values: dict[str, Any]) -> Draft:
    draft = base.copy()
    draft.values |= values
    return draft


def _reshaped(plan: Plan, base: Draft, lot: int) -> Iterator[tuple[Draft, str]]:
    """Two sizes change places, or one gives the other a factor."""
    pairs = _rotated(list(itertools.combinations(axes_of(plan), 2)), lot)
    # First those that leave the most tensors their volumes.
    pairs.sort(key=lambda pair: len(_users(plan, pair[0]) ^ _users(plan, pair[1])))
    for first, second in pairs:
        a, b = first.of(plan.scope), second.of(plan.scope)
        if a != b:
            if together := _swapped_everywhere(plan, first, second):
                yield _with(base, together), ""
            yield _with(base, with_sizes(plan.scope, {first: b, second: a})), ""
        elif (factor := _least_factor(a)) > 1:
            yield _with(base, with_sizes(plan.scope, {first: a // factor, second: b * factor})), ""
    lone = {star: plan.scope[star] for star in plan.op.stars if len(plan.scope[star]) == 1}
    if lone:
        split = {s: (_least_factor(n), n // _least_factor(n)) for s, (n,) in lone.items()}
        yield _with(base, split), ""


def _users(plan: Plan, size: Size) -> set[str]:
    types = {name: plan.op.tensors[name] for name in plan.inputs}
    return {name for name, t in types.items() if any(size.name in dim.names for dim in t.dims)}


def _swapped_everywhere(plan: Plan, first: Size, second: Size) -> dict[str, Any]:
    """Two axes of one list, swapped in the other lists too, as broadcasting would have it."""
    if first.name != second.name or first.entry is None or second.entry is None:
        return {}
    rank = len(plan.scope[first.name])
    i, j = first.entry - rank, second.entry - rank
    sizes: dict[Size, int] = {}
    for star in plan.op.stars:
        if len(plan.scope[star]) >= -i:
            sizes |= {Size(star, i): plan.scope[star][j], Size(star, j): plan.scope[star][i]}
    return with_sizes(plan.scope, sizes) if len(sizes) > 2 else {}


def _least_factor(number: int) -> int:
    return next((factor for factor in (2, 3, 5, 7) if number % factor == 0), 1)


def _with_other_param(
    plan: Plan, base: Draft, kernel: Kernel, lot: int
) -> Iterator[tuple[Draft, str]]:
    op = plan.op
    names = _rotated([name for name in op.keywords if name in op.params], lot)
    others = [
        [(name, value) for value in other_values(op.params[name], plan.params[name])]
        for name in names
        if name in kernel.keywords
    ]
    # One value of each parameter, before a second of any.
    for name, value in by_turns(others):
        yield _with(base, {name: value}), f"{name}={value}"


def _relaid(plan: Plan, base: Draft, lot: int) -> Iterator[tuple[Draft, str]]:
    op = plan.op
    leaders = [name for name in op.layouts if name not in op.layout_leaders and plan.spec[name]]
    for name in _rotated(leaders, lot):
        for layout in _rotated(list(op.layouts[name]), lot // len(leaders)):
            draft = base.copy()
            for tensor in op.layouts:
                if name in (tensor, op.layout_leaders.get(tensor)):
                    draft.change(tensor, layout=layout)
            yield draft, f"{name} in {layout}"
