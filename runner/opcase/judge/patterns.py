"""The kinds of error that wrong values can have in common, each in words."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, float_limits

# Fewer wrong elements could fit a pattern by chance.
_FEWEST_FOR_A_RULE = 4
_SYSTEMATIC = (
    "but the errors come back on other data, as rounding's do not: look for a wrong constant or "
    "formula. Only an approximation that is meant needs extra_rtol or extra_atol"
)


def kinds_of_error(
    got: Array, expected: Array, allowed: Array, wrong: Array, dtype: str
) -> Iterator[str]:
    """For wide arrays of one shape. `dtype` is the output's."""
    finite = np.isfinite(got) & np.isfinite(expected)
    if not finite[wrong].all() or np.count_nonzero(wrong) < 3:
        return
    yield from _arithmetic(got[finite], expected[finite], allowed[finite], wrong[finite])
    if dtype in INTEGERS:
        yield from _integer_rounding(got[wrong], expected[wrong])
        return
    if finite.all():
        yield from _scaled_rows(got, expected, allowed, wrong)
    if wrong[finite].mean() > 0.1:
        yield from _narrow_accuracy(got[finite], expected[finite], dtype)


def _arithmetic(got: Array, expected: Array, allowed: Array, wrong: Array) -> Iterator[str]:
    factor = np.median((got / expected)[wrong].real)
    if (np.abs(got - factor * expected) <= allowed * max(abs(factor), 1)).all():
        yield f"scaled by {factor:.6g}"
    offset = np.median((got - expected)[wrong].real)
    if (np.abs(got - expected - offset) <= allowed + 1e-4 * abs(offset))[wrong].all():
        yield f"off by the constant {offset:.6g}"


def _integer_rounding(got: Array, expected: Array) -> Iterator[str]:
    if got.size >= _FEWEST_FOR_A_RULE and (got == expected - np.sign(expected)).all():
        yield "one nearer to zero, as from truncating instead of rounding"


def _scaled_rows(got: Array, expected: Array, allowed: Array, wrong: Array) -> Iterator[str]:
    """As when a softmax's sum or a norm's variance has terms that it should not."""
    if got.ndim < 2 or got.dtype.kind == "c" or wrong.sum(axis=-1).max() < _FEWEST_FOR_A_RULE:
        return
    products = (got * expected).sum(axis=-1, keepdims=True)
    factors = np.nan_to_num(products / (expected * expected).sum(axis=-1, keepdims=True), nan=1)
    if (np.abs(got - factors * expected) <= allowed * np.maximum(np.abs(factors), 1)).all():
        yield f"each row scaled by its own factor, from {factors.min():.6g} to {factors.max():.6g}"


def _narrow_accuracy(got: Array, expected: Array, dtype: str) -> Iterator[str]:
    sizes = np.abs(expected)
    error = (np.abs(got - expected) / (sizes + sizes.mean())).max()
    for narrow in ("float32", "float16", "bfloat16"):
        rounding = float_limits(narrow)[0]
        if rounding > float_limits(dtype)[0] and rounding / 16 < error < rounding * 6:
            named = "TF32 or float16" if (dtype, narrow) == ("float32", "float16") else narrow
            yield f"{named} accuracy; if that is meant, {_declaration(dtype, narrow)}"


def accuracy_named_in(patterns: Sequence[str]) -> str:
    """The narrow type whose rounding a mismatch looks like, or ""."""
    found = (re.match(r"(?:TF32 or )?(\w+) accuracy", pattern) for pattern in patterns)
    return next((match[1] for match in found if match), "")


def as_systematic(pattern: str) -> str:
    """For errors that are as small as a narrow type's rounding, and have turned out to be none."""
    named, is_accuracy, _ = pattern.partition(" accuracy; ")
    return f"{named} accuracy, {_SYSTEMATIC}" if is_accuracy else pattern


def _declaration(dtype: str, narrow: str) -> str:
    """The narrowest one that would do: a 16-bit accumulator excuses most faults too."""
    if narrow == "float32":
        return 'declare precision="float32"'
    advice = "declare the error of approximate functions with extra_rtol or extra_atol"
    return f'{advice}, or precision="tf32"' if (dtype, narrow) == ("float32", "float16") else advice
