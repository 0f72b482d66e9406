"""MLU-OPS' whole-tensor scores, computed in blocks so that memory stays small."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from opcase.arrays.dtypes import BLOCK, PARTS, Array, blocks, name_of, numpy_dtype
from opcase.arrays.neutral import are_same_special

IGNORED = -1.0
_EPSILON = 1e-9
# Below these magnitudes DIFF3 is an absolute error.
_SMALL = {"float16": 1e-4, "float32": 1e-6}


def score(got: Array, baseline: Array, names: Collection[str]) -> dict[str, tuple[float, ...]]:
    """Each score, twice for complex data. Non-finite elements that agree are left out."""
    dtype = name_of(got.dtype)
    part = PARTS.get(dtype, dtype)
    flat = [np.ascontiguousarray(x).reshape(-1).view(numpy_dtype(part)) for x in (got, baseline)]
    step = 2 if dtype in PARTS else 1
    scores: dict[str, tuple[float, ...]] = dict.fromkeys(names, ())
    with np.errstate(all="ignore"):
        for start in range(step):
            pair = flat[0][start::step], flat[1][start::step]
            found = _distances(*pair, _SMALL.get(part, 0.0), "DIFF3" in names)
            if "DIFF4" in names:
                found["DIFF4"] = _bias(*pair)
            if "DIFF_KL" in names:
                found["DIFF_KL"] = _divergence(*flat)
            scores = {name: (*scores[name], found[name]) for name in names}
    return scores


def breaches(name: str, value: float, threshold: float) -> bool:
    if not math.isfinite(value):
        return True
    if name == "DIFF4":
        return threshold >= 0 and value in (0, 1)
    return value > threshold and (name != "DIFF_KL" or threshold >= 0) and value != IGNORED


def _finite_pairs(got: Array, baseline: Array) -> tuple[Array, Array]:
    got, baseline = got.astype(np.float64), baseline.astype(np.float64)
    agree = are_same_special(got, baseline)
    return (got[~agree], baseline[~agree]) if agree.any() else (got, baseline)


def _blocks(got: Array, baseline: Array) -> Iterator[tuple[Array, Array]]:
    return ((got[block], baseline[block]) for block in blocks(got.size))


def _distances(got: Array, baseline: Array, small: float, relative: bool) -> dict[str, float]:
    # One block's sums are good to 1e-6 in float32, which is twice as quick.
    quick = got.size > BLOCK and got.dtype == np.float32
    ones = np.ones(min(got.size, BLOCK), np.float32)
    error = size = error_norm = size_norm = worst = worst_relative = 0.0
    for pair in _blocks(got, baseline):
        sums = _block_sums(*pair, ones, small, relative) if quick else None
        if sums is None or not math.isfinite(sum(sums)):
            sums = _block_sums(*_finite_pairs(*pair), ones, small, relative)
        if not math.isfinite(sums[4]):
            return dict.fromkeys(("DIFF1", "DIFF2", "DIFF3", "DIFF3_2"), math.inf)
        error, size = error + sums[0], size + sums[1]
        error_norm, size_norm = math.hypot(error_norm, sums[2]), math.hypot(size_norm, sums[3])
        worst, worst_relative = max(worst, sums[4]), max(worst_relative, sums[5])
    return {
        "DIFF1": error / (size + _EPSILON),
        "DIFF2": error_norm / math.hypot(size_norm, math.sqrt(_EPSILON)),
        "DIFF3": worst_relative,
        "DIFF3_2": worst,
    }


def _block_sums(
    got: Array, baseline: Array, ones: Array, small: float, relative: bool
) -> tuple[float, ...]:
    error, size = got - baseline, np.abs(baseline)
    np.abs(error, out=error)
    ones = ones[: error.size]
    sums = (error @ ones, size @ ones, _norm(error), _norm(size), error.max(initial=0))
    if not relative:
        return (*map(float, sums), 0.0)
    tiny = size < small if size.min(initial=small) < small else None
    size += _EPSILON
    if tiny is not None:
        size[tiny] = 1
    return (*map(float, sums), float(np.divide(error, size, out=size).max(initial=0)))


def _norm(sizes: Array) -> float:
    norm = math.sqrt(sizes @ sizes)
    if norm == math.inf and sizes.dtype == np.float64 and (largest := sizes.max()) < math.inf:
        return float(largest * _norm(sizes / largest))
    return norm


def _bias(got: Array, baseline: Array) -> float:
    got, baseline = _finite_pairs(got, baseline)
    differ = got != baseline
    pairs = np.unique(got[differ] + 1j * baseline[differ])
    return float(np.mean(pairs.real < pairs.imag)) if pairs.size >= 100 else IGNORED


def _divergence(got: Array, baseline: Array) -> float:
    if got.size < 1000:
        return IGNORED
    p, q = (np.maximum(np.abs(side), 1e-10) for side in _finite_pairs(got, baseline))
    p, q = p / p.sum(), q / q.sum()
    return float(np.sum((p - q) * np.log(p / q)) / 2)
