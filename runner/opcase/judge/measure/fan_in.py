"""How rounding errors add up in each element, from the number of terms behind it."""

import math

import numpy as np

from opcase.arrays.dtypes import Array, spread_sample, widened
from opcase.judge.measure.oracle import Oracle, Tensors, largest_finite
from opcase.judge.measure.probes import remembered

# Even an elementwise op is a few operations, and a library's function errs by a few roundings.
LEAST_TERMS = 16
# Adding N equal terms in order errs by up to N/4 roundings: half of what this then allows.
_TERMS_PER_GROWTH = 16
# An element's own count is only good to a factor of about two. These keep chance from deciding.
_FAR_MORE = 4
_FAR_FEWER = 16
# Large enough to show in any sum, and small enough to keep a value in its domain.
_CHANGE = 2.0**-6
# This share of a tensor ends on no boundary of a row or a tile.
_GOLDEN_SECTION = 0.381966
# A shorter input cannot make a sum long enough for alike values to matter.
_FEWEST_ALIKE = 256
# Values that differ by less than this share of the largest round alike in a long sum.
_ALIKE = 2.0**-10


@remembered
def growth(oracle: Oracle) -> Tensors:
    """√N for N terms, whose errors partly cancel; up to N/16 if they are alike and do not."""
    alike = alike_share(oracle)
    return {
        name: np.maximum(np.sqrt(terms), terms * (alike / _TERMS_PER_GROWTH))
        for name, terms in _terms(oracle).items()
    }


@remembered
def rough_growth(oracle: Oracle) -> dict[str, float]:
    """The same from one run, and on the high side. An output that shows nothing is left out."""
    inputs, longest = oracle.copies(), max(values.size for values in oracle.inputs.values())
    for name in oracle.floats:
        inputs[name].reshape(-1)[int(inputs[name].size * _GOLDEN_SECTION)] = np.nan
    found = {}
    for name, changed in _changed(oracle, inputs).items():
        if changed.any():
            terms = max(_FAR_MORE * float(changed.mean()) * longest, LEAST_TERMS)
            found[name] = max(math.sqrt(terms), terms * alike_share(oracle) / _TERMS_PER_GROWTH)
    return found


def _terms(oracle: Oracle) -> Tensors:
    """The tensor's average, which is exact, except where an element's own count is far from it."""
    total = sum(oracle.inputs[name].size for name in _summed_inputs(oracle))
    averages, terms = average_terms(oracle), {}
    for name, own in _own_terms(oracle, total).items():
        average = averages[name]
        counts = np.full(own.shape, average)
        np.copyto(counts, np.minimum(_FAR_MORE * own, total), where=own > _FAR_MORE * average)
        np.copyto(counts, _FAR_MORE * own, where=own * _FAR_FEWER < average)
        terms[name] = np.maximum(counts, LEAST_TERMS)
    return terms


def _summed_inputs(oracle: Oracle) -> list[str]:
    return oracle.floats or [name for name, values in oracle.inputs.items() if values.size]


@remembered
def average_terms(oracle: Oracle) -> dict[str, float]:
    """If one of I inputs reaches k of O outputs, an output has about k·I/O terms."""
    averages = dict.fromkeys(oracle.expected, float(LEAST_TERMS))
    for name in oracle.largest_of(_summed_inputs(oracle)):
        size = oracle.inputs[name].size
        for position in {0, size // 2, int(size * _GOLDEN_SECTION)}:
            for output, changed in _reach(oracle, name, position).items():
                terms = np.count_nonzero(changed) * size / max(changed.size, 1)
                averages[output] = max(averages[output], float(terms))
    return averages


def _reach(oracle: Oracle, name: str, position: int) -> Tensors:
    """Which elements depend on one input element. NaN shows most, if the reference takes it."""
    if name in oracle.floats:
        inputs = oracle.copies()
        inputs[name].reshape(-1)[position] = np.nan
        changed = _changed(oracle, inputs)
        if any(mask.any() for mask in changed.values()):
            return changed
    inputs = oracle.copies()
    flat = inputs[name].reshape(-1)
    flat[position] = flat[position] * 0.5 + (flat[position] == 0)
    return _changed(oracle, inputs)


def _own_terms(oracle: Oracle, total: int) -> Tensors:
    """A rough count for each element.

    A random 1/16 of the inputs is changed, then 1/32, and so on. An element with N terms feels
    the change while the share is above about 1/N, so each run that it feels doubles its count.
    """
    counts = {name: np.full(x.size, LEAST_TERMS / 2) for name, x in oracle.expected.items()}
    generator = np.random.Generator(np.random.PCG64(0))
    for level in range(int(math.log2(LEAST_TERMS)), total.bit_length() + 1):
        inputs = oracle.copies()
        for name in _summed_inputs(oracle):
            flat = inputs[name].reshape(-1)
            chosen = generator.integers(0, flat.size, generator.binomial(flat.size, 0.5**level))
            flat[chosen] = flat[chosen] * (1 - _CHANGE) + (flat[chosen] == 0) * _CHANGE
        for name, changed in _changed(oracle, inputs).items():
            counts[name][changed] *= 2
    return counts


def _changed(oracle: Oracle, inputs: Tensors) -> Tensors:
    changed = {}
    for name, values in oracle.run(inputs).items():
        before = oracle.expected[name]
        changed[name] = np.reshape((values != before) & (before == before), -1)
    return changed


@remembered
def alike_share(oracle: Oracle) -> float:
    """The largest share of an input's values that are alike."""
    return max((_alike_share(oracle.inputs[name]) for name in oracle.floats), default=0.0)


def _alike_share(values: Array) -> float:
    if values.size <= _FEWEST_ALIKE:
        return 0.0
    sample = widened(spread_sample(values, 4096))
    if np.unique(sample).size <= LEAST_TERMS:
        return 1.0
    sample = np.sort(sample.real[np.isfinite(sample)])
    ends = np.searchsorted(sample, sample + largest_finite(values) * _ALIKE, "right")
    return float((ends - np.arange(sample.size)).max(initial=0)) / max(sample.size, 1)
