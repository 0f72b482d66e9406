"""Noticing a reference that is given float64 and computes in float32.

Model code casts to float32 inside, and JAX does so silently without x64. Such a reference errs as
much as a kernel, and does not feel a slight noise. That is also how it is found: its outputs
follow a change of an input that float32 can hold, and ignore one that it cannot.
Witness: a_reference_that_casts_to_float32.
"""

import numpy as np

from opcase.arrays.neutral import sample
from opcase.judge.measure.oracle import Arrays, Oracle, remembered
from opcase.judge.measure.sizes import sizes_of

_BELOW_FLOAT32 = 2.0**-38
_ABOVE_FLOAT32 = 2.0**-19
# An output that moves by more than this share of the largest has jumped, as floor does.
_JUMP = 2.0**-6
# A movement under this share of the value could vanish in float64 itself, at the smaller step.
_FAINT = 2.0**-30
# A float64 formula that cancels also ignores small changes, but then differs in float32.
_SAME_IN_FLOAT32 = 2.0**-12
# Each costs a run or two, and a model has hundreds.
_MOST_INPUTS = 8
_SAMPLE = 1 << 14


@remembered
def loses_precision(oracle: Oracle) -> bool:
    if not oracle.notes.is_opaque:
        return False
    largest = sorted(oracle.floats, key=lambda name: -oracle.sizes[name])[:_MOST_INPUTS]
    return any(_ignores_low_bits(oracle, name) for name in largest)


def _ignores_low_bits(oracle: Oracle, name: str) -> bool:
    def moves(outputs: Arrays) -> Arrays:
        return {output: sample(x, _SAMPLE) for output, x in oracle.distances(outputs).items()}

    slight = moves(oracle.run(oracle.jittered(_BELOW_FLOAT32, 0, only=[name])))
    if all(np.count_nonzero(moved) > moved.size / 2 for moved in slight.values()):
        return False
    clear = moves(oracle.run(oracle.jittered(_ABOVE_FLOAT32, 0, only=[name])))
    for output in slight.keys() & clear.keys():
        expected = sizes_of(oracle, output)
        sizes = np.abs(sample(expected.flat, _SAMPLE))
        follows = (clear[output] > _FAINT * sizes) & (clear[output] < _JUMP * expected.peak)
        ignores = follows & (slight[output] == 0)
        if np.count_nonzero(ignores) > max(np.count_nonzero(follows) / 2, sizes.size / 8):
            errors = moves(oracle.in_float32).get(output)
            if errors is None or np.median((errors / sizes)[ignores]) < _SAME_IN_FLOAT32:
                return True
    return False
