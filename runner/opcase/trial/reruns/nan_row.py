"""A rerun with NaN in one row of a batch, which must stay in that row.

The rows of a batch are different users' requests, and its padding may hold anything.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.neutral import Placed, like
from opcase.arrays.resident import placed_arrays, updated
from opcase.arrays.slicing import Rows
from opcase.findings import Failure, Stage
from opcase.judge.measure.oracle import Arrays
from opcase.judge.problem import Problem
from opcase.trial.reruns.poison import moved_outputs, poisonable, takes_poison
from opcase.trial.reruns.rerun import FirstCall, Rerun, Reruns

_NAN_ROW = "nan-row"


def _nan_row(first: FirstCall) -> Iterator[Rerun]:
    kernel, specs = first.kernel, first.problem.call.inputs
    batches = {n: lead for n in poisonable(first) if (lead := _leading_dims(specs[n].shape))}
    is_declined = "non-finite" in kernel.unsupported or not kernel.nan_safe
    if batches and not is_declined and takes_poison(first, _NAN_ROW):
        name, lead = next(iter(batches.items()))
        # Beside a matrix, another of as many rows is as likely to be its factor.
        alike = [n for n in batches if batches[n] == lead and len(specs[n].shape) > 2]
        if not (name in alike and len(alike) > 1 and _check(first, alike, lead)):
            _check(first, [name], lead)
    yield from ()


def _leading_dims(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Up to the first axis that has several rows. None for a tensor that is one row."""
    axis = next((axis for axis, dim in enumerate(shape[:-1]) if dim > 1), -1)
    return shape[: axis + 1]


def _check(first: FirstCall, names: list[str], lead: tuple[int, ...]) -> bool:
    """Raises Failure. False if the reference does not treat that axis as a batch."""
    problem, caller, rows = first.problem, first.caller, first.problem.spot_checked_rows
    middle = (rows.shape_of(names[0], lead)[-1] - 1) // 2
    at = rows.in_whole(names[0], lead, len(lead) - 1, middle)
    index, spans = (0,) * (len(lead) - 1) + (at,), _spans(first, lead[-1], at)
    inputs = updated(problem.inputs, {name: _with_nan(problem, name, index) for name in names})
    other = problem.with_inputs(inputs).as_variant_of(problem, is_spot_checked=True)
    free = _reached(problem, other.spot_checked_part, rows, spans)
    if free is None:
        return False
    words = f"on the rerun with NaN in row {at} of {' and '.join(names)}"
    advice = f"the reference keeps it from the others; {first.kernel.how_to_decline('non-finite')}"
    with caller.at(Stage(_NAN_ROW, words, advice)):
        outputs = caller.offer(first.frame, problem, inputs)
        moved = outputs and moved_outputs(first, outputs, free)
        try:
            if moved:
                caller.judge(first.frame, problem, moved)
        except Failure:
            # So far, only an excerpt may have shown that the reference keeps it in.
            if _reached(problem, other, Rows(), spans):
                raise
    return True


def _with_nan(problem: Problem, name: str, index: tuple[int, ...]) -> Placed:
    values = neutral.dense_copy(placed_arrays(problem.inputs)[name])
    values[index] = math.nan
    return values


def _spans(first: FirstCall, rows: int, at: int) -> list[tuple[int, range]]:
    """What the row may stand for along an axis of some length: itself, or its packed sequence."""
    spans = [(rows, range(at, at + 1))]
    for lengths in (each for each in first.variations.segments() if each.sum() == rows):
        ends = np.cumsum(lengths)
        which = int(np.searchsorted(ends, at, "right"))
        spans += [
            (rows, range(ends[which] - lengths[which], ends[which])),
            (len(lengths), range(which, which + 1)),
        ]
    return spans


def _reached(
    own: Problem, other: Problem, rows: Rows, spans: list[tuple[int, range]]
) -> Arrays | None:
    """For each output, the elements that the row may spoil: one of the spans, or else all.

    `other` has the NaN, and only these `rows` of the call.
    """
    if not (other.is_valid and other.sibling):
        return None
    free, is_kept = {}, False
    for name in own.compared:
        shape, after = own.outputs[name].shape, other.oracle.exact[name]
        is_reached = other.sibling.oracle.exact[name] != after
        mask = np.ones((1,) * len(shape), bool)
        for (dim, span), axis in itertools.product(spans, range(len(shape))):
            hit: Placed = neutral.true_along(is_reached, axis) if shape[axis] == dim else ()
            ends = [int(hit[0]), int(hit[-1])] if len(hit) else []
            if ends and all(rows.in_whole(name, shape, axis, end) in span for end in ends):
                mask = np.zeros((dim, *(1,) * (len(shape) - axis - 1)), bool)
                mask[span.start : span.stop] = is_kept = True
                break
        free[name] = like(mask, after)
    return free if is_kept else None


RERUNS: Reruns = {_NAN_ROW: _nan_row}
