"""Signs that a case could hardly fail."""

import itertools
from collections.abc import Mapping

import numpy as np

from opcase.arrays.dtypes import INTEGERS, float_limits, widened
from opcase.arrays.neutral import Placed, dtype_name, glimpse, sample, size

# With fewer elements a tensor is an edge case, and may be constant by right.
_FEWEST = 8
_SAMPLE = 1 << 10


def is_edge(inputs: Mapping[str, Placed], expected: Mapping[str, Placed]) -> bool:
    largest = max((size(values) for values in expected.values()), default=0)
    return largest < _FEWEST or any(not size(values) for values in inputs.values())


def weaknesses(
    inputs: Mapping[str, Placed], expected: Mapping[str, Placed], dtypes: Mapping[str, str]
) -> list[str]:
    found, constant = [], []
    for name, values in expected.items():
        if size(values) < _FEWEST:
            continue
        seen = widened(sample(values, _SAMPLE))
        if (seen == seen[0]).all() and (values == values.reshape(-1)[0]).all():
            constant.append(name)
        if dtypes[name] not in INTEGERS:
            fits = np.count_nonzero(np.abs(seen) <= float_limits(dtypes[name])[2])
            if (share := 1 - fits / seen.size) > 0.25:
                found.append(
                    f"{share:.0%} of {name} is non-finite; choose data that stays in range"
                )
    if constant and len(constant) == sum(size(values) >= _FEWEST for values in expected.values()):
        found.append(f"{' and '.join(constant)} is constant; choose data that varies")
    floats = {
        n: x for n, x in inputs.items() if size(x) >= _FEWEST and dtype_name(x) not in INTEGERS
    }
    starts = {name: glimpse(values.reshape(-1)[:256]) for name, values in floats.items()}
    for first, second in itertools.combinations(floats, 2):
        count = min(starts[first].size, starts[second].size)
        if starts[first][:count].tobytes() == starts[second][:count].tobytes():
            found.append(
                f"{first} and {second} have identical values; give each its own seed, or none"
            )
    return found
