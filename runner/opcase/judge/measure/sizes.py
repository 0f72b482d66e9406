"""How large the values of an output are, and how errors are pooled over its rows."""

import math
import weakref
from functools import cached_property

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import sampling_step
from opcase.arrays.neutral import Placed, clipped, namespace
from opcase.judge.measure.oracle import Oracle, remembered

# Enough elements for a median, and enough of a row for its level.
_SAMPLE = 1 << 11
_SHORTEST_ROW = 32
# The pooled error of a row counts as much as this many runs of the element itself.
_WEIGHT_OF_THE_ROW = 2
_LEAST = 2.0**-1000


class Sizes:
    """The expected values of one float output."""

    def __init__(self, oracle: Oracle, expected: Placed, ceiling: float) -> None:
        """Values above the ceiling overflow, and say nothing about the others."""
        self._ceiling, self.shape = ceiling, tuple(expected.shape)
        # The oracle may keep this, and a cycle would keep their tensors long after the check.
        self._oracle: Oracle = weakref.proxy(oracle)
        self.flat = neutral.as_floats(expected).reshape(-1)
        self._xp = namespace(self.flat)

    @cached_property
    def _sample(self) -> np.ndarray:
        return neutral.sample(self.flat, _SAMPLE)

    @cached_property
    def typical(self) -> float:
        sizes = np.abs(self._sample)
        sizes = sizes[(sizes > 0) & (sizes <= self._ceiling)]
        if not sizes.size:
            # Terms that cancel exactly in the reference need not do so in a kernel.
            return self.peak or self._oracle.largest_input
        ranks = [sizes.size // 10, sizes.size // 2]
        lowest_tenth, median = np.partition(sizes, ranks)[ranks].tolist()
        if median <= 8 * lowest_tenth:
            return float(median)
        # Where the values span many decades, the median would leave the small half unchecked.
        return float(min(median, max(self._oracle.largest_input or median, 8 * lowest_tenth)))

    @cached_property
    def peak(self) -> float:
        return neutral.largest_finite(self.flat, math.nextafter(self._ceiling, math.inf))

    @cached_property
    def distinct(self) -> int:
        """Among a sample. Equal values have equal errors, and count as one."""
        return int(np.unique(self._sample).size)

    @cached_property
    def nonzero(self) -> int:
        """A few zeros that the sample misses are not worth a pass over all the values."""
        is_full = self._sample.all()
        return neutral.size(self.flat) if is_full else int(self._xp.count_nonzero(self.flat))

    @cached_property
    def _scales(self) -> Placed:
        """By rows: each value's size plus the level of its row, to which errors are compared."""
        xp, length = self._xp, 1
        for dim in reversed(self.shape):
            length *= dim if length < _SHORTEST_ROW else 1
        sizes = neutral.finite_or_zero(xp.abs(self.flat)).reshape(-1, length)
        # A geometric mean, which one huge value does not raise.
        some = sizes[:, :: length // _SHORTEST_ROW | 1] + max(self.typical, _LEAST)
        return sizes + xp.exp(xp.mean(xp.log(some), axis=1, keepdims=True))

    def relative(self, errors: Placed) -> Placed:
        """The errors of one run by rows, in units in which a row's are about equal."""
        return errors.reshape(self._scales.shape) / self._scales

    @property
    def spots(self) -> slice:
        """A few elements from all over."""
        return slice(0, None, sampling_step(neutral.size(self.flat), _SAMPLE // 8))

    def usual_share(self, deviations: Placed) -> float:
        """The standard error of most elements in those units, from the ones at `spots`."""
        return _middle(neutral.to_host(deviations / self._scales.reshape(-1)[self.spots]))

    def scaled(self, share: float) -> Placed:
        """Standard errors that are this share everywhere."""
        return (self._scales * share).reshape(-1)

    def by_place(self, deviations: Placed, across: tuple[int, ...]) -> Placed:
        """The usual standard error of the rows that differ only on these axes.

        A geometric mean, so that a steep row or a large value excuses no others.
        """
        xp, axes = self._xp, tuple({*across, len(self.shape) - 1})
        logs = xp.log(clipped(deviations, _LEAST, None)).reshape(self.shape)
        return xp.exp(xp.mean(logs, axis=axes, keepdims=True))

    def with_places(self, deviations: Placed) -> Placed:
        """No row's is below what is usual in its place, such as one position in all the heads.

        In a few rows among thousands, the reference's errors cancel by chance and a kernel's do
        not. Witness: steep_first_rows.
        """
        leading = [axis for axis, dim in enumerate(self.shape[:-1]) if dim > 1]
        found = deviations.reshape(self.shape)
        for axis in leading if len(leading) > 1 else ():
            others = tuple(each for each in leading if each != axis)
            found = self._xp.maximum(found, self.by_place(deviations, others))
        return found.reshape(-1)

    def deviations(self, squares: Placed, runs: int) -> Placed:
        """Each element's standard error, from the sum of its squared relative errors.

        A few runs say little about one element, so each leans on its row, and a lucky row on the
        others. The row's mean is of errors and not of squares, so that one steep element does not
        excuse its neighbours.
        """
        xp = self._xp
        live = clipped(xp.count_nonzero(squares, axis=1, keepdims=True), 1, None)
        means = xp.sum(xp.sqrt(squares), axis=1, keepdims=True) / live
        means = clipped(means, _middle(neutral.sample(means, _SAMPLE // 8)), None)
        # The mean of few normal errors falls short of their root mean square by this factor.
        pooled = means * means * ((1 + 0.57 / runs) / runs)
        variances = (squares + _WEIGHT_OF_THE_ROW * pooled) / (runs + _WEIGHT_OF_THE_ROW)
        return (xp.sqrt(variances) * self._scales).reshape(-1)


def _middle(values: np.ndarray) -> float:
    """The median, on which NumPy's own function spends ten times as long."""
    ordered = np.sort(values)
    return float(ordered[(ordered.size - 1) // 2] + ordered[ordered.size // 2]) / 2


@remembered
def sizes_of(oracle: Oracle, name: str) -> Sizes:
    """Of an output as the reference gives it."""
    return Sizes(oracle, oracle.exact[name], np.finfo(np.float64).max)


@remembered
def peak_of(oracle: Oracle, name: str) -> float:
    """The largest absolute value that the reference gives for an output; NaN if one is."""
    return neutral.peak(oracle.exact[name])
