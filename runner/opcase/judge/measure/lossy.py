"""Noticing a reference that is given float64 and computes in float32.

Model code casts to float32 inside, and JAX does so silently without x64. Such a reference errs as
much as a kernel, and shows no slope under a fine step. That is also how it is found: its outputs
follow a change of an input that float32 can hold, and ignore one that it cannot.
"""

import numpy as np

from opcase.judge.measure.oracle import Oracle, as_wide, largest_finite
from opcase.judge.measure.probes import remembered

_BELOW_FLOAT32 = 2.0**-32
_ABOVE_FLOAT32 = 2.0**-19
# An output that moves by more than this share of the largest has jumped, as floor does.
_JUMP = 2.0**-6
# A movement under this share of the value could vanish in float64 itself, at the smaller step.
_FAINT = 2.0**-30
# A float64 formula that cancels also ignores small changes, but then differs in float32.
_SAME_IN_FLOAT32 = 2.0**-12


@remembered
def loses_precision(oracle: Oracle) -> bool:
    return any(_ignores_low_bits(oracle, name) for name in oracle.largest_of(oracle.floats))


def _ignores_low_bits(oracle: Oracle, name: str) -> bool:
    slight = oracle.distances(oracle.run(oracle.jittered(_BELOW_FLOAT32, 0, only=name)))
    if all(np.count_nonzero(moved) > moved.size / 2 for moved in slight.values()):
        return False
    clear = oracle.distances(oracle.run(oracle.jittered(_ABOVE_FLOAT32, 0, only=name)))
    for output in slight.keys() & clear.keys():
        sizes = np.abs(as_wide(oracle.expected[output])).reshape(-1)
        follows = clear[output] > _FAINT * sizes
        follows &= clear[output] < _JUMP * largest_finite(sizes)
        ignores = follows & (slight[output] == 0)
        if np.count_nonzero(ignores) > max(np.count_nonzero(follows) / 2, sizes.size / 8):
            errors = oracle.distances(oracle.single).get(output)
            if errors is None or np.median((errors / sizes)[ignores]) < _SAME_IN_FLOAT32:
                return True
    return False
