"""Keeping an op's integer inputs valid while the sizes around them shrink.

An op does not say which integers are valid, but its `data` gives examples. Those show whether a
size bounds them, as for an index or a length, and whether they are a permutation or offsets.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.case.recipe import Recipe
from opcase.case.tensors import some_inputs
from opcase.faults import IfValid
from opcase.options import Options

# At a size this small, a few draws reach the largest valid value.
_PROBED_SIZE = 2
_PROBES = 8
_FEWEST_FOR_A_PATTERN = 6


class Indices:
    """What the op's own draws show about the integers of one case."""

    def __init__(self, original: Recipe, options: Options) -> None:
        self._original, self._options = original, options
        self._slacks: dict[tuple[str, str], int | None] = {}
        self._examples: dict[str, Array] | None = None

    def fitted(self, before: Recipe, after: Recipe) -> Iterator[Recipe]:
        """`after` with its fixed integers made to fit its sizes, in each way that may be valid."""
        plan = after.plan
        names = [n for n, x in after.fixed.items() if n in after.op.data and x.dtype.kind in "iu"]
        lowered = list(_lowered(before, after))
        if plan is None or not lowered or not plan.inputs.keys() & names:
            yield after
            return
        # A case that expects a refusal is invalid on purpose.
        is_valid = not plan.draft.node.HasField("expect_error")
        for clip_all in (False, True):
            fixed = dict(after.fixed)
            for name in plan.inputs.keys() & names:
                for symbol, old, new in lowered:
                    slack = self._slack(name, symbol) if is_valid else None
                    if slack is not None or clip_all:
                        x, top = fixed[name], max(new - (slack or 0), 0)
                        fixed[name] = np.where((x > top) & (x <= old), top, x).astype(x.dtype)
            candidate = replace(after, fixed=fixed)
            given = {n: x for n, x in candidate.given(plan).items() if n in names and is_valid}
            if all(self._keeps_pattern(n, x, before.fixed.get(n, x)) for n, x in given.items()):
                yield candidate

    def _slack(self, name: str, symbol: str) -> int | None:
        """How far below a size the values stay: 1 for indices, 0 for lengths, None if unrelated."""
        if (name, symbol) not in self._slacks:
            small = self._original.with_values({symbol: _PROBED_SIZE})
            draws = (self._drawn(small.with_seed(seed)).get(name) for seed in range(_PROBES))
            tops = [int(x.max()) for x in draws if x is not None and x.size]
            is_bounded = bool(tops) and max(tops) <= _PROBED_SIZE
            self._slacks[name, symbol] = int(max(tops) < _PROBED_SIZE) if is_bounded else None
        return self._slacks[name, symbol]

    def _keeps_pattern(self, name: str, values: Array, earlier: Array) -> bool:
        if self._examples is None:
            self._examples = self._drawn(self._original)
        example = self._examples.get(name)
        if example is None or example.size < _FEWEST_FOR_A_PATTERN or not values.ndim:
            return True
        if _ascend(example) and np.ptp(example):
            return np.array_equal(values, earlier)  # offsets, whose last one may have to be a size
        return _are_distinct(values) or not _are_distinct(example)

    def _drawn(self, recipe: Recipe) -> dict[str, Array]:
        """The integer inputs that the op itself would supply."""
        plan = recipe.plan
        if plan is None or plan.fault:
            return {}
        names = [n for n, t in plan.inputs.items() if n in plan.op.data and "int" in t.dtype]
        with IfValid():  # the op may have no data for these sizes
            return some_inputs(plan, self._options, names)
        return {}


def _lowered(before: Recipe, after: Recipe) -> Iterator[tuple[str, int, int]]:
    for symbol in after.op.symbols:
        old, new = (each.draft.values.get(symbol) for each in (before, after))
        if isinstance(old, int) and isinstance(new, int) and new < old:
            yield symbol, old, new


def _ascend(values: Array) -> bool:
    return bool((values[..., 1:] >= values[..., :-1]).all()) and values.shape[-1] > 1


def _are_distinct(values: Array) -> bool:
    ordered = np.sort(values)
    return bool((ordered[..., 1:] != ordered[..., :-1]).all())
