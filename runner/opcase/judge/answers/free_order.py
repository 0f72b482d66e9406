"""A top-k or a sort that promises no order among equal values, inside the reference.

An answer is right if the reference gives it with its ties broken in another way. The ways that are
tried are those that the kernel's own integer outputs suggest, and "the first" and "the last".
Witness: ties_in_top_k.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opcase.arrays.disturbance import Ranking
from opcase.arrays.dtypes import INTEGERS, Array, are_equal, widened
from opcase.arrays.grid import Grid, narrow_type_among
from opcase.judge.problem import Problem
from opcase.ops.reference import Tensors

# Where the kernel's positions go among their equals, as a reference may go on to take the first of
# the order, to reverse it, or to take its last.
_FIRST, _LAST_REVERSED, _LAST = range(3)


@dataclass
class _Preference:
    """Breaks ties in favour of some positions."""

    positions: Array | None
    placing: int
    # Computed values that this type rounds alike are equal in a kernel.
    narrow: Grid | None
    has_seen_ties: bool = False

    def __call__(self, ranking: Ranking) -> Array:
        keys = np.moveaxis(widened(ranking.values), ranking.axis, -1)
        if keys.dtype.kind == "f":
            keys, origin = np.where(np.isnan(keys), np.inf, keys), ranking.origin
            if self.narrow and origin and origin.is_narrow and not origin.is_input:
                keys = self.narrow.nearest(keys)
        if ranking.is_descending:
            keys = -keys if keys.dtype.kind == "f" else ~keys
        ranks = self._ranks(keys.shape, ranking.axis)
        order = np.lexsort((ranks, keys))
        in_order = np.take_along_axis(keys, order, -1)
        self.has_seen_ties |= bool(ranking.parts) or (in_order[..., 1:] == in_order[..., :-1]).any()
        if ranking.parts:
            parts = np.searchsorted(ranking.parts, np.arange(keys.shape[-1]), "right")
            within = np.take_along_axis(ranks, order, -1), np.broadcast_to(parts, keys.shape)
            order = np.take_along_axis(order, np.lexsort(within), -1)
        return np.ascontiguousarray(np.moveaxis(order, -1, ranking.axis))

    def _ranks(self, shape: tuple[int, ...], axis: int) -> Array:
        """For each element, its place among its equals."""
        length, given = shape[-1], self.positions
        ranks = np.empty(shape, np.int64)
        ranks[...] = np.arange(length) + (-length if self.placing == _LAST else length)
        rows = ranks.reshape(-1, max(length, 1))
        if given is not None and rows.size and not given.size % len(rows):
            given = np.moveaxis(given, axis, -1) if given.ndim == len(shape) else given
            given = given.reshape(len(rows), -1).clip(0, length - 1)
            np.put_along_axis(rows, given, np.arange(given.shape[1]), -1)
        return -ranks if self.placing == _LAST_REVERSED else ranks


def with_other_ties(problem: Problem, outputs: Tensors, may_round: bool) -> Iterator[Problem]:
    """The same problem with other right outputs. `may_round` allows 16-bit intermediates."""
    notes = problem.oracle.notes
    if problem.stored or problem.tie_break or not (notes.has_free_order or notes.is_opaque):
        return
    narrow = narrow_type_among(problem.oracle.dtypes.values()) if may_round else None
    integers = [n for n in problem.compared if problem.outputs[n].dtype in INTEGERS - {"bool"}]
    ways = [(widened(outputs[name]), placing) for name in integers for placing in range(3)]
    for positions, placing in (*ways, (None, _FIRST), (None, _LAST_REVERSED)):
        preference = _Preference(positions, placing, narrow)
        other = replace(problem, tie_break=preference)
        if not other.is_valid or not preference.has_seen_ties:
            return
        ours, theirs = problem.expected(), other.expected()
        has_same_shapes = all(x.shape == ours[name].shape for name, x in theirs.items())
        if has_same_shapes and not all(are_equal(x, ours[n]).all() for n, x in theirs.items()):
            yield other
