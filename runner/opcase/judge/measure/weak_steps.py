"""The steps of a reference at which a float32 kernel errs by more than a few roundings.

A layer's output depends on all its inputs, and yet no one sum in it is long. So each step gets the
error of its own terms, and not that of the whole op. Witness: a_fault_beside_a_long_sum.
"""

import math
from typing import Any

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.disturbance import Disturbance, Kind, Step
from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.neutral import Placed
from opcase.judge.measure.growth import Growth, growth
from opcase.judge.measure.oracle import Oracle, remembered

# A step's usual error covers the rounding of a score of this size.
_USUAL_SCORE = 4
_SAMPLE = 64


class WeakSteps(Disturbance):
    """Learns from one run how many times the usual error each step has."""

    def __init__(self, longest: Growth) -> None:
        self._longest = longest
        # By a step's kind and the shapes of its operands.
        self.factors: dict[object, float] = {}
        self._previous: Step | None = None
        # The terms of the previous step, and the size of the scores in the latest exponential.
        self._terms = self._score = 1.0

    def factor_at(self, step: Step) -> float:
        return self.factors.get(_key(step), 1)

    def change(self, result: Placed, step: Step) -> None:
        self._terms = min(self._terms_in(result, step), self._longest.terms)
        of_sums = self._longest._replace(terms=self._terms).of_a_step
        factor = max(of_sums, self._score_in(step) / _USUAL_SCORE)
        if factor > self.factor_at(step):
            self.factors[_key(step)] = factor
        self._previous = step

    def _terms_in(self, result: Placed, step: Step) -> float:
        """In each element of the result. Infinite where the shapes do not tell."""
        if step.kind not in (Kind.SUM, Kind.PRODUCT):
            return math.inf if step.kind in (Kind.CONVOLUTION, Kind.ROUTINE) else 1
        arrays = sorted(_arrays(step), key=neutral.size, reverse=True)
        if not arrays:
            return math.inf
        if step.kind is Kind.PRODUCT:
            return math.sqrt(math.prod(map(neutral.size, arrays[:2])) / neutral.size(result))
        indices = [x for x in arrays if neutral.dtype_name(x) in INTEGERS]
        if indices and len(arrays) > 1:  # a scatter
            return neutral.size(indices[0])
        terms = neutral.size(arrays[0]) / neutral.size(result)
        terms = terms if terms >= 2 else max(result.shape, default=1)  # a running sum
        # A kernel may make one sum of the reference's two. Witness: a_sum_over_two_axes.
        return terms * self._terms if self._follows(Kind.SUM) else terms

    def _score_in(self, step: Step) -> float:
        """For a step that gives the weights of a softmax: the size of the scores behind them.

        A backward pass computes the scores again, and their new roundings are not normalised away.
        Witness: scores_that_are_computed_twice.
        """
        if step.kind is Kind.EXPONENTIAL:
            shifted = _arrays(self._previous) if self._previous and self._follows(Kind.ADD) else []
            self._score = _usual_size(min(shifted, key=neutral.size)) if shifted else 1
        elif not (step.kind is Kind.DIVIDE and self._follows(Kind.SUM)):
            self._score = self._score if step.kind is Kind.SUM else 1
            return 1
        return self._score

    def _follows(self, kind: Kind) -> bool:
        return self._previous is not None and self._previous.kind is kind


def _usual_size(values: Placed) -> float:
    sizes = np.abs(neutral.as_floats(neutral.sample(neutral.plain(values), _SAMPLE)))
    return float(np.median(neutral.finite_or_zero(sizes)))


def _arrays(step: Step) -> list[Any]:
    return [operand for operand in step.operands if hasattr(operand, "shape")]


def _key(step: Step) -> object:
    return step.kind, *(tuple(operand.shape) for operand in _arrays(step))


@remembered
def weak_steps(oracle: Oracle) -> WeakSteps:
    found = WeakSteps(max(growth(oracle).values()))
    oracle.run(oracle.copies(), disturbance=found)
    return found
