"""Signs that a case could hardly fail."""

import itertools
from collections.abc import Mapping

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, float_limits, name_of, spread_sample, widened

# With fewer elements a tensor is an edge case, and may be constant by right.
_FEWEST = 8
_SAMPLE = 1 << 16


def is_edge(inputs: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    largest = max((values.size for values in expected.values()), default=0)
    return largest < _FEWEST or any(not values.size for values in inputs.values())


def weaknesses(
    inputs: Mapping[str, Array], expected: Mapping[str, Array], dtypes: Mapping[str, str]
) -> list[str]:
    found, constant = [], []
    for name, values in expected.items():
        if values.size < _FEWEST:
            continue
        sample = widened(spread_sample(values, _SAMPLE))
        if (sample == sample[0]).all():
            constant.append(name)
        if dtypes[name] not in INTEGERS:
            fits = np.count_nonzero(np.abs(sample) <= float_limits(dtypes[name])[2])
            if (share := 1 - fits / sample.size) > 0.25:
                found.append(
                    f"{share:.0%} of {name} is non-finite; choose data that stays in range"
                )
    if constant and len(constant) == sum(values.size >= _FEWEST for values in expected.values()):
        found.append(f"{' and '.join(constant)} is constant; choose data that varies")
    floats = {
        n: x for n, x in inputs.items() if x.size >= _FEWEST and name_of(x.dtype) not in INTEGERS
    }
    for first, second in itertools.combinations(floats, 2):
        count = min(floats[first].size, floats[second].size, 256)
        if floats[first].flat[:count].tobytes() == floats[second].flat[:count].tobytes():
            found.append(
                f"{first} and {second} have identical values; give each its own seed, or none"
            )
    return found
