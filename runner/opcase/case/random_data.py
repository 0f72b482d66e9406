"""Drawing a tensor's values as its `random_data` says."""

import numpy as np

from opcase import schema
from opcase.arrays.dtypes import INTEGERS, PARTS, Array, integer_limits, narrowed, numpy_dtype
from opcase.arrays.rng import Rng
from opcase.case.upstream_random import UpstreamRng
from opcase.case.values import check_codes
from opcase.errors import CaseError
from opcase.machine import on_all_cores
from opcase.schema import Message

# Values are drawn in float64, so a large tensor is filled this many at a time.
_BLOCK = 1 << 18
# float8_e8m0fnu has neither sign nor zero. A type of four bits needs every code that it has.
_OWN_BOUNDS = {
    "bool": (0, 2),
    "float8_e8m0fnu": (0, 8),
    "float4_e2m1fn": (-6, 6),
    "int4": (-8, 8),
    "uint4": (0, 16),
}


def default_values(rng: Rng, dtype: str, count: int) -> Array:
    """Floats in [-1, 1), integers from 0 to 9, or an even mix of true and false."""
    usual = (0, 10) if dtype in INTEGERS else (-1, 1)
    return _drawn(rng, False, _OWN_BOUNDS.get(dtype, usual), dtype, count, "FLOOR")


def random_values(
    data: Message, rng: Rng, seed: int | None, dtype: str, count: int, round_mode: str
) -> Array:
    """A flat array, from MLU-OPS' generator if there is a seed and from `rng` otherwise."""
    gaussian, settings = distribution_of(data)
    part = PARTS.get(dtype, dtype)
    source = rng if seed is None else UpstreamRng(seed, double=part == "float64")
    rounding = "FLOOR" if data.convert_dtype or dtype not in ("int8", "int16") else round_mode
    values = _drawn(source, gaussian, settings, dtype, count, rounding)
    for sprinkle in data.sprinkle:
        if dtype in INTEGERS and not np.isfinite(sprinkle.value):
            raise CaseError(f"{dtype} cannot hold {sprinkle.value}")
        check_codes(np.array([sprinkle.value]), dtype)
        chosen = rng.uniform(0, 1, count) < sprinkle.share
        values[chosen] = narrowed(np.array(sprinkle.value), dtype)
    return values


def distribution_of(data: Message) -> tuple[bool, tuple[float, float]]:
    """Whether the data is Gaussian, and its mean and deviation or else its bounds."""
    name = schema.enum_name(data, "distribution")
    if name not in ("UNIFORM", "GAUSSIAN"):
        raise CaseError(f"the distribution {name} cannot be drawn; use UNIFORM or GAUSSIAN")
    if not data.HasField("distribution") and (data.HasField("mu") or data.HasField("sigma")):
        raise CaseError("mu and sigma need `distribution: GAUSSIAN`")
    first, second = ("mu", "sigma") if name == "GAUSSIAN" else ("lower_bound", "upper_bound")
    suffix = "_double" if data.HasField(f"{first}_double") else ""
    return name == "GAUSSIAN", (getattr(data, first + suffix), getattr(data, second + suffix))


def _drawn(
    source: Rng | UpstreamRng,
    gaussian: bool,
    settings: tuple[float, float],
    dtype: str,
    count: int,
    rounding: str,
) -> Array:
    values = np.empty(count, numpy_dtype(dtype))
    part = PARTS.get(dtype, dtype)
    numbers = values.view(numpy_dtype(part))
    # Gaussian values are drawn in one go: their method discards spare draws at the end of a call.
    block = max(numbers.size, 1) if gaussian else _BLOCK
    targets = [numbers[start : start + block] for start in range(0, numbers.size, block)]

    def fill(turn: tuple[Rng | UpstreamRng, Array]) -> None:
        source, target = turn
        with np.errstate(all="ignore"):
            drawn = (source.normal if gaussian else source.uniform)(*settings, target.size)
            if part == "float16" and isinstance(source, UpstreamRng):
                drawn = _ties_away(drawn)
            target[:] = _to_integers(drawn, part, rounding) if part in INTEGERS else drawn

    if isinstance(source, Rng) and len(targets) > 1:
        list(on_all_cores(fill, [(source.take_turn(each.size), each) for each in targets]))
    else:
        for target in targets:
            fill((source, target))
    return values


def _ties_away(drawn: Array) -> Array:
    """Nudged so that rounding to float16 breaks ties away from zero."""
    return drawn.astype(np.float64) * (1 + 2.0**-40)


def _to_integers(drawn: Array, dtype: str, rounding: str) -> Array:
    if dtype == "bool":
        return drawn.astype(np.int64).astype(np.uint8).astype(bool)
    if dtype == "uint64":
        return np.abs(drawn).astype(np.uint64)
    wide = drawn.astype(np.float64)
    if rounding == "FLOOR":
        whole = np.floor(wide)
    elif rounding == "ROUND_TO_EVEN":
        whole = np.rint(wide)
    elif rounding == "ROUND_HALF_UP":
        whole = np.floor(wide + 0.5)
    else:
        whole = np.trunc(wide + np.copysign(0.5, wide))
    if dtype in ("int4", "uint4", "int8", "int16"):
        whole = np.clip(whole, *integer_limits(dtype))
    return np.asarray(whole.astype(np.int64).astype(numpy_dtype(dtype)))
