"""Outputs with many right forms, brought into the reference's before they are compared.

An output's size may depend on the data, its order may be free, a part of it may be unspecified,
and at a tie a kernel may make another choice, on which its other outputs then depend.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, are_equal, name_of, narrowed, widened
from opcase.errors import DeclarationError
from opcase.findings import Failure, failure
from opcase.judge.answers.decisions import Decisions
from opcase.judge.answers.hooks import OpHooks
from opcase.judge.answers.ties import ROUNDING_STEP
from opcase.judge.measure.jumps import TOUCH_STEP
from opcase.judge.measure.oracle import on_host
from opcase.judge.problem import Problem
from opcase.ops.reference import Tensors

_NEARBY_RUNS = 16


class Answers(NamedTuple):
    """The right answers to a problem."""

    problem: Problem
    hooks: OpHooks
    # Gives the mask of a choice's elements that are right, among these outputs.
    right_integers: Callable[[str, Tensors], Array]
    # Raises Failure unless outputs are right for another problem.
    judge_as: Callable[[Problem, Tensors], None]

    def settled(self, outputs: Tensors) -> Tensors:
        """Outputs that are as right as these, and as like the reference's as may be."""
        if wrong_size := self._wrong_size(outputs):
            return self._from_nearby_inputs(outputs, wrong_size)
        problem = self.problem
        if problem.call.op.answer_axes and problem.oracle.floats and not problem.stored:
            outputs = Decisions(self.hooks, outputs, self.judge_as).settled()
        outputs = self._in_order(self._without_unspecified(outputs))
        return self._with_the_references_choices(outputs)

    def _right(self, name: str) -> Array:
        return narrowed(self.problem.expected()[name], self.problem.call.outputs[name].dtype)

    def _wrong_size(self, outputs: Tensors) -> Failure | None:
        for name, tensor in self.problem.outputs.items():
            if outputs[name].shape != tensor.shape:
                shapes = f"{list(outputs[name].shape)}, but these inputs give {list(tensor.shape)}"
                return failure("shape", f"{name} has shape {shapes}", tensor=name)
        return None

    def _from_nearby_inputs(self, outputs: Tensors, wrong_size: Failure) -> Tensors:
        """Rounding can tip a value over a threshold. At an exact tie the reference decides."""
        if not any(self._sized_like(outputs, TOUCH_STEP)):
            for nearby in self._sized_like(outputs, ROUNDING_STEP):
                try:
                    self.judge_as(nearby, outputs)
                except Failure:
                    continue
                return {name: narrowed(x, name_of(outputs[name].dtype)) for name, x in self._all()}
        raise wrong_size

    def _all(self) -> Iterator[tuple[str, Array]]:
        for name, values in self.problem.oracle.expected.items():
            yield name, self.problem.stored.get(name, values)

    def _sized_like(self, outputs: Tensors, step: float) -> Iterator[Problem]:
        problem = self.problem
        for run in range(_NEARBY_RUNS if problem.oracle.floats and not problem.stored else 0):
            moved = problem.oracle.jittered(-step if run % 2 else step, run // 2)
            nearby = problem.with_moved_inputs(on_host(moved))
            if nearby.is_valid and all(
                outputs[name].shape == tensor.shape for name, tensor in nearby.outputs.items()
            ):
                yield nearby

    def _without_unspecified(self, outputs: Tensors) -> Tensors:
        free = self.hooks.unspecified(outputs)
        filled = {name: np.where(free[name], self._right(name), outputs[name]) for name in free}
        return {**outputs, **filled}

    def _in_order(self, outputs: Tensors) -> Tensors:
        """Records are matched by their ranks, so integers go first: they have no rounding."""
        call = self.problem.call
        axes = {n: axis for n, axis in call.op.unordered.items() if n in self.problem.compared}
        if not axes:
            return outputs
        names = sorted(axes, key=lambda name: call.outputs[name].dtype not in INTEGERS)
        got = [_as_records(outputs[name], axes[name]) for name in names]
        right = [_as_records(self._right(name), axes[name]) for name in names]
        if len({records.shape[:2] for records in right}) > 1:
            raise DeclarationError(f"{' and '.join(names)} differ along their `unordered` axes")
        order = np.take_along_axis(_ranking(got), np.argsort(_ranking(right)), -1)
        return dict(outputs) | {
            name: np.take_along_axis(records, order[..., None], 1).reshape(outputs[name].shape)
            for name, records in zip(names, got, strict=True)
        }

    def _with_the_references_choices(self, outputs: Tensors) -> Tensors:
        """What follows from a kernel's own choice is judged here, and then replaced."""
        problem = self.problem
        chosen = {name: outputs[name] for name in problem.call.op.choices}
        chosen = {name: got for name, got in chosen.items() if name in problem.compared}
        if all(are_equal(got, self._right(name)).all() for name, got in chosen.items()):
            return outputs
        if not all(self.right_integers(name, outputs).all() for name in chosen):
            return outputs
        other = problem.with_inputs({**problem.inputs, **chosen})
        if not all(
            are_equal(other.expected()[name], widened(got)).all() for name, got in chosen.items()
        ):
            raise DeclarationError(f"the reference ignores the {' and '.join(chosen)} it is given")
        self.judge_as(other, outputs)
        theirs, ours = other.expected(), problem.expected()
        return dict(outputs) | {
            name: np.where(theirs[name] != ours[name], self._right(name), outputs[name])
            for name in problem.compared
        }


def _as_records(values: Array, axis: int) -> Array:
    """With the axes: batch, record, field."""
    if not -values.ndim <= axis < values.ndim:
        raise DeclarationError(f"`unordered` is {axis}, for an output of rank {values.ndim}")
    return values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)


def _ranking(tensors: list[Array]) -> Array:
    """For each batch, the order that sorts its records by their first field, then their second."""
    fields = [field for records in tensors for field in np.moveaxis(widened(records), -1, 0)]
    return np.asarray(np.lexsort(fields[::-1], axis=-1))
