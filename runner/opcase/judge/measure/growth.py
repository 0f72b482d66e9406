"""How many terms are added up in an element. A traced sum is one step, however long it is."""

import math
from typing import NamedTuple

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import widened
from opcase.arrays.neutral import Placed
from opcase.judge.measure.oracle import Arrays, Oracle, remembered
from opcase.judge.measure.sizes import sizes_of

# Even an elementwise op is a few operations.
_LEAST_TERMS = 16
# Adding N equal terms in order errs by up to N/4 roundings. Witness: a_sum_of_alike_terms.
_ALIKE_TERMS_PER_GROWTH = 16
# The input elements that are changed, by enough to show in any sum and to stay in their domain.
_CHANGED = 16
_CHANGE = 2.0**-6
# Atomic additions move a result by less than this share of the largest.
_UNMOVED = 2.0**-44
# Its multiples fall on no boundary of a row or a tile.
_GOLDEN_SECTION = 0.381966
# A shorter input cannot make a sum long enough for alike values to matter.
_FEWEST_ALIKE = 256
# Values that differ by less than this share of the largest round alike in a long sum.
_ALIKE = 2.0**-10
_SAMPLE = 4096


class Growth(NamedTuple):
    """Of the errors in one output."""

    terms: float = _LEAST_TERMS
    # The largest share of an input's values that are alike, and whose errors do not cancel.
    alike: float = 0.0

    @property
    def of_a_sum(self) -> float:
        """About how many roundings the errors of all the additions come to."""
        return max(math.sqrt(self.terms), self.alike * self.terms / _ALIKE_TERMS_PER_GROWTH)

    @property
    def of_a_step(self) -> float:
        """The same in units of a wide step's error, which covers 64 terms."""
        of_alike = self.alike * self.terms / (2 * _ALIKE_TERMS_PER_GROWTH)
        return max(math.sqrt(self.terms) / 8, of_alike, 1)


@remembered
def growth(oracle: Oracle) -> dict[str, Growth]:
    """From one run. If a share p of the inputs changes, 1 - exp(-p·N) of the sums of N do."""
    names = oracle.floats or [name for name, size in oracle.sizes.items() if size]
    total = sum(oracle.sizes[name] for name in names)
    count = min(_CHANGED, total)
    moves, found = oracle.distances(oracle.run(_changed(oracle, names, total, count))), {}
    least, alike = max(_LEAST_TERMS, _most_repeated_index(oracle)), alike_share(oracle)
    for name, values in oracle.exact.items():
        # Sums that cancel whatever their terms are do not move. Witness: long_sums_that_cancel.
        terms = total / max(neutral.size(values), 1)
        if name in moves and neutral.size(values) and count:
            is_moved = moves[name] > _UNMOVED * sizes_of(oracle, name).peak
            share = int(neutral.namespace(is_moved).count_nonzero(is_moved)) / neutral.size(values)
            terms = max(terms, min(-math.log1p(-share) / count, 1) * total if share < 1 else total)
        found[name] = Growth(max(terms, least), alike)
    return found


def _changed(oracle: Oracle, names: list[str], total: int, count: int) -> Arrays:
    inputs = oracle.copies()
    places = [int((at + at * _GOLDEN_SECTION % 1) * total / count) for at in range(count)]
    for name in names:
        flat, size = inputs[name].reshape(-1), oracle.sizes[name]
        if own := [place for place in places if 0 <= place < size]:
            index = neutral.like(np.array(own), flat)
            xp, values = neutral.namespace(flat), flat[index]
            if name in oracle.floats:
                flat[index] = xp.where(values == 0, _CHANGE, values * (1 - _CHANGE))
            elif oracle.dtypes[name] != "bool":
                flat[index] = xp.where(values == 0, 1, values // 2)
        places = [place - size for place in places]
    return inputs


def _most_repeated_index(oracle: Oracle) -> float:
    """One bin of a scatter may get far more terms than the others. Witness: a_hot_bin."""
    most = 0.0
    for name, values in oracle.inputs.items():
        if oracle.dtypes[name] in ("int32", "int64") and oracle.sizes[name] > _FEWEST_ALIKE:
            sample = neutral.sample(values, _SAMPLE)
            repeats = np.unique(sample, return_counts=True)[1].max()
            most = max(most, (repeats - 1) * oracle.sizes[name] / sample.size)
    return most


@remembered
def alike_share(oracle: Oracle) -> float:
    return max((_alike_share(oracle.inputs[name]) for name in oracle.floats), default=0.0)


def _alike_share(values: Placed) -> float:
    if neutral.size(values) <= _FEWEST_ALIKE:
        return 0.0
    sample = widened(neutral.sample(values, _SAMPLE))
    if np.unique(sample).size <= _LEAST_TERMS:
        return 1.0
    sample = np.sort(sample.real[np.isfinite(sample)])
    ends = np.searchsorted(sample, sample + neutral.largest_finite(sample) * _ALIKE, "right")
    # In any data a few values are that close by chance.
    return max(float((ends - np.arange(sample.size)).max(initial=0)) - 32, 0) / max(sample.size, 1)
