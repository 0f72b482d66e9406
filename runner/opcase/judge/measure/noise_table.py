"""Normal noise from one table, since drawing it anew would take longer than most references do."""

import random
from functools import cache, lru_cache
from typing import Any

import numpy as np

from opcase.arrays.dtypes import Array
from opcase.arrays.neutral import Placed, is_complex, is_on_host, like, namespace, size, window

# A prime, so that no two rows get the same numbers.
_PERIOD = 32_749


@cache
def _normal_numbers() -> Array:
    """Twice over, so that a whole period can start anywhere."""
    return np.tile(np.random.Generator(np.random.PCG64(0)).standard_normal(_PERIOD), 2)


@lru_cache(64)
def _tables(deviation: float, centre: float) -> dict[Any, Placed]:
    """For each device."""
    return {None: centre + deviation * _normal_numbers()}


def noise(generator: random.Random, values: Placed, deviation: float, centre: float = 0) -> Placed:
    """A number for each of the values, beside them. The result must not be written to."""
    tables, device = _tables(deviation, centre), None if is_on_host(values) else values.device
    if device not in tables:
        tables[device] = like(tables[None], values)
    numbers = _stretch(generator, tables[device], values)
    if is_complex(values):
        return numbers + 1j * (_stretch(generator, tables[device], values) - centre)
    return numbers


def _stretch(generator: random.Random, table: Placed, values: Placed) -> Placed:
    count, start = size(values), int(generator.random() * _PERIOD)
    if count <= _PERIOD:
        return window(table, start, values.shape)
    repeated = namespace(table).tile(table[start : start + _PERIOD], (-(-count // _PERIOD),))
    return repeated[:count].reshape(values.shape)
