"""Normal noise from one table, since drawing it anew would take longer than most references do."""

import random
from functools import lru_cache
from typing import Any

import numpy as np

from opcase.arrays.neutral import (
    Placed,
    dense_copy,
    is_complex,
    is_dense,
    is_on_host,
    like,
    repeated,
    size,
    widened,
    window,
)

# A prime, so that no two rows get the same numbers.
_PERIOD = 32_749


# For each device, with None for NumPy. Twice over, so that a whole period can start anywhere.
_normal_numbers: dict[Any, Placed] = {}


@lru_cache(64)
def _table(device: Any, deviation: float, centre: float) -> Placed:
    return centre + deviation * _normal_numbers[device]


def noise(generator: random.Random, values: Placed, deviation: float, centre: float = 0) -> Placed:
    """A number for each of the values, beside them. The result must not be written to."""
    device = None if is_on_host(values) else values.device
    if device not in _normal_numbers:
        drawn = np.random.Generator(np.random.PCG64(0)).standard_normal(_PERIOD, np.float32)
        _normal_numbers[device] = repeated(widened(like(drawn, values)), (2 * _PERIOD,))
    table = _table(device, deviation, centre)
    numbers = _stretch(generator, table, values)
    if is_complex(values):
        return numbers + 1j * (_stretch(generator, table, values) - centre)
    return numbers


def _stretch(generator: random.Random, table: Placed, values: Placed) -> Placed:
    count, start = size(values), int(generator.random() * _PERIOD)
    if count <= _PERIOD:
        return window(table, start, values.shape)
    return repeated(table[start : start + _PERIOD], values.shape)


def shake(generator: random.Random, values: Placed, deviation: float, centre: float = 1) -> None:
    """Multiplies the values by noise, in place."""
    count = size(values)
    if count <= _PERIOD or is_complex(values) or not is_dense(values):
        values *= noise(generator, values, deviation, centre)
        return
    # By periods, since spelling out the noise of a large array takes longer than applying it.
    flat, whole = values.reshape(-1), count - count % _PERIOD
    factors = noise(generator, flat[:_PERIOD], deviation, centre)
    periods, rest = flat[:whole].reshape(-1, _PERIOD), flat[whole:]
    periods *= factors
    rest *= factors[: count - whole]


def shaken(generator: random.Random, values: Placed, deviation: float, centre: float = 1) -> Placed:
    if size(values) <= _PERIOD or not is_dense(values):
        return values * noise(generator, values, deviation, centre)
    copy = dense_copy(values)
    shake(generator, copy, deviation, centre)
    return copy
