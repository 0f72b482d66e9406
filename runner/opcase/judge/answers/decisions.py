"""Answers that take the other side of a threshold or a tie, for an op that has `decided_per`.

Such an answer is right if the reference gives it, whole, on inputs a few roundings away. So this
is a search for those inputs. It first tries the reference in float32, and the moves that turn every
tie the same way, as `>=` for `>` or "the last wins" does. Then it tries random ones, and if the
outputs do jump, it climbs: it redraws a part of the best move so far, and keeps the result unless
that explains less.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, float_limits, narrowed, widened
from opcase.arrays.neutral import largest_finite
from opcase.arrays.rng import Rng
from opcase.findings import failure
from opcase.judge.answers.hooks import OpHooks
from opcase.judge.answers.ties import ROUNDING_STEP
from opcase.judge.problem import Problem
from opcase.ops.reference import Tensors

# For each float input and parameter, how far each value moves, as a share of its size.
_Move = dict[str, Array]

_RANDOM_RUNS = 16
_MOST_CLIMBING_RUNS = 2048
# The climb ends after this many runs without a gain, for each element that any run has missed.
_PATIENCE = 24
# The elements that all climbing runs together may read and write.
_CLIMBING_BUDGET = 1 << 24
_HALVINGS = 4
# A zero moves by this share of the data's size, and an output that moves this little has not.
_STEP_OF_ZERO = 2.0**-40
_UNMOVED = 2.0**-32
# Floats that are this close come from one decision. The bound judges them afterwards.
_ALIKE = 2.0**-10
_ALIKE_ROUNDINGS = 8


class Decisions:
    """The search for one set of outputs."""

    def __init__(
        self, hooks: OpHooks, outputs: Tensors, judge_as: Callable[[Problem, Tensors], None]
    ) -> None:
        self._problem = problem = hooks.problem
        self._hooks, self._outputs, self._judge_as = hooks, outputs, judge_as
        axes = problem.call.op.answer_axes
        # For each output that is part of the answers, the axes that tell one answer from another.
        self._axes = {name: axes[name] for name in problem.compared if name in axes}
        self._settled = dict(outputs)
        # The elements that no run has given yet, and those that some run has not.
        self._unseen = self._missed = self._misses(problem)

    def settled(self) -> Tensors:
        """With the reference's answer in the place of each other right one. Raises Failure."""
        if not any(mask.any() for mask in self._unseen.values()):
            return self._outputs
        self._fewest = at_first = self._counts(self._unseen)
        self._open = at_first > 0
        self._best = {name: np.zeros(values.size) for name, values in self._values.items()}
        if single := self._in_float32():
            self._compare(single)
        for move in self._moves():
            self._try(move)
        # Where most of the misses are in no run, an answer is simply wrong, and the test fails.
        if (2 * self._counts(self._unseen) <= at_first)[self._open].all():
            self._climb()
        self._reject_mixtures()
        return self._settled

    def _climb(self) -> None:
        last_gain, patience = 0, _PATIENCE * self._counts(self._missed)[self._open].sum()
        runs = min(_CLIMBING_BUDGET // self._problem.oracle.elements, _MOST_CLIMBING_RUNS)
        for run in range(runs):
            before = self._fewest[self._open].sum()
            if not before or run - last_gain > patience:
                return
            self._try(self._redrawn(self._best, run))
            if self._fewest[self._open].sum() < before:
                last_gain = run

    def _in_float32(self) -> Problem | None:
        problem = self._problem
        if "float64" in problem.oracle.dtypes.values() or not problem.oracle.single:
            return None
        single = problem.oracle.single.items()
        return problem.with_stored({n: narrowed(x, problem.outputs[n].dtype) for n, x in single})

    def _try(self, move: _Move) -> None:
        if not self._open.any():
            return
        nearby = self._moved(move)
        if not nearby.is_valid:
            return
        counts = self._compare(nearby)
        if counts[self._open].sum() <= self._fewest[self._open].sum():
            self._best, self._fewest = move, counts

    def _compare(self, nearby: Problem) -> Array:
        """Adopts the answers that this problem gives, and counts the misses in each."""
        misses = self._misses(nearby)
        self._unseen = {name: self._unseen[name] & misses[name] for name in misses}
        self._missed = {name: self._missed[name] | misses[name] for name in misses}
        counts = self._counts(misses)
        if (found := self._open & (counts == 0)).any():
            self._adopt(nearby, found)
        return counts

    def _adopt(self, nearby: Problem, found: Array) -> None:
        """Judges these answers by the run that gives them, and replaces them with our own."""
        theirs, ours = nearby.expected(), self._problem.expected()
        dtypes = {name: tensor.dtype for name, tensor in self._problem.outputs.items()}
        judged = {name: narrowed(x, dtypes[name]) for name, x in _outputs_of(nearby).items()}
        for name in self._axes:
            is_free, values = self._free(name, nearby), widened(theirs[name])
            has_moved = ~np.isclose(values, ours[name], 0, self._unmoved, equal_nan=True)
            has_moved |= is_free != self._free(name, self._problem)
            taken = self._spread(found, name) & has_moved
            judged[name] = np.where(taken & ~is_free, self._outputs[name], judged[name])
            own = narrowed(ours[name], dtypes[name])
            self._settled[name] = np.where(taken, own, self._settled[name])
        self._judge_as(nearby, judged)
        self._open = self._open & ~found

    def _reject_mixtures(self) -> None:
        """The bound takes one element at a time, and would let each have a side of its own."""
        is_mixed = self._open & (self._counts(self._unseen) == 0)
        if is_mixed.any() and len(self._steps) == 1:  # 16 bits may tip more than can be searched
            names, at = " and ".join(self._axes), np.argwhere(np.atleast_1d(is_mixed))[0].tolist()
            where = f" at {at}" if is_mixed.ndim else ""
            detail = (
                f"{names}: the inputs lie on a threshold or a tie, where either decision is right, "
                f"but the answer{where} mixes the results of different decisions"
            )
            raise failure("values", detail, tensor=next(iter(self._axes)))

    def _misses(self, problem: Problem) -> dict[str, Array]:
        """The elements that are far from what the reference gives for a problem."""
        misses = {}
        for name in self._axes:
            got, right = widened(self._outputs[name]), widened(problem.expected()[name])
            is_alike = got == right
            if problem.outputs[name].dtype not in INTEGERS and not is_alike.all():
                share = max(_ALIKE, _ALIKE_ROUNDINGS * float_limits(problem.outputs[name].dtype)[0])
                room = share * largest_finite(right) + self._unmoved
                is_alike = np.isclose(got, right, 0, room, equal_nan=True)
            if not is_alike.all():
                is_alike |= self._free(name, problem)
            misses[name] = ~is_alike
        return misses

    def _free(self, name: str, problem: Problem) -> Array:
        """The elements that the op itself leaves open or accepts."""
        op, hooks = problem.call.op, OpHooks(problem, self._hooks.roundoff, _outputs_of(problem))
        free = np.zeros(self._outputs[name].shape, bool)
        for keyword, by_output in (("unspecified", op.unspecified), ("accept", op.accept)):
            if name in by_output:
                free |= hooks.mask(name, by_output[name], self._outputs, keyword)
        return free

    def _counts(self, masks: Tensors) -> Array:
        """For each answer, how many of its elements are marked."""
        counts = (mask.sum(self._other_axes(name)) for name, mask in masks.items())
        return np.asarray(sum(counts))

    def _spread(self, by_answer: Array, name: str) -> Array:
        return np.expand_dims(by_answer, self._other_axes(name))

    def _other_axes(self, name: str) -> tuple[int, ...]:
        return tuple(a for a in range(self._outputs[name].ndim) if a not in self._axes[name])

    @cached_property
    def _unmoved(self) -> float:
        return _UNMOVED * (self._problem.oracle.largest_input or 1.0)

    @cached_property
    def _values(self) -> dict[str, Array]:
        """All that may move."""
        problem = self._problem
        params = {n: np.array(x) for n, x in problem.call.params.items() if isinstance(x, float)}
        inputs = {name: widened(problem.inputs[name]) for name in problem.oracle.floats}
        return inputs | {n: x for n, x in params.items() if n not in problem.call.op.exact}

    @cached_property
    def _steps(self) -> list[float]:
        """A few roundings of the wide type, and one of a narrower type that an input has."""
        dtypes = self._problem.oracle.dtypes
        roundoff = max(float_limits(dtypes[name])[0] for name in self._problem.oracle.floats)
        if roundoff > ROUNDING_STEP:
            return [ROUNDING_STEP, roundoff]
        return [ROUNDING_STEP * roundoff / float_limits("float32")[0]]

    def _moves(self) -> Iterator[_Move]:
        values = self._values
        params = [name for name in values if name in self._problem.call.params]
        for step in self._steps:
            shifts = (0, step, -step) if params else (0,)
            # The first pair would be no move at all.
            for shift, slope in list(itertools.product(shifts, (0, step, -step)))[1:]:
                ramps = {name: np.linspace(-slope, slope, x.size) for name, x in values.items()}
                yield ramps | dict.fromkeys(params, np.full(1, shift))
            for run in range(_RANDOM_RUNS // 2):
                rng = Rng("decisions", run)
                move = {name: rng.uniform(-step, step, x.size) for name, x in values.items()}
                yield move
                yield {name: -shares for name, shares in move.items()}

    def _redrawn(self, move: _Move, run: int) -> _Move:
        """Each step in turn, for a quarter of the values, then for an eighth, and so on."""
        turn, halvings = divmod(run, _HALVINGS)
        rng, step, share = (
            Rng("climb", run),
            self._steps[turn % len(self._steps)],
            0.25 / 2**halvings,
        )
        return {
            name: np.where(rng.uniform(0, 1, x.size) < share, rng.uniform(-step, step, x.size), x)
            for name, x in move.items()
        }

    def _moved(self, move: _Move) -> Problem:
        problem, moved = self._problem, {}
        for name, values in self._values.items():
            at_zero = _STEP_OF_ZERO / self._steps[-1] * (largest_finite(values) or 1.0)
            sizes = np.where(values == 0, at_zero, np.nan_to_num(np.abs(values), posinf=0))
            moved[name] = values + sizes * move[name].reshape(values.shape)
        params = {name: float(moved.pop(name)) for name in problem.call.params if name in moved}
        nearby = problem.with_moved_inputs({**problem.inputs, **moved})
        return replace(nearby, call=replace(problem.call, params=problem.call.params | params))


def _outputs_of(problem: Problem) -> Tensors:
    return {**problem.oracle.expected, **problem.stored}
