"""Putting a wrong output into words, and into a heat map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, bits, float_limits, name_of, widened

# Fewer wrong elements could fit a pattern by chance.
_FEWEST_FOR_A_RULE = 4
_MAP_ROWS, _MAP_COLUMNS = 32, 64


@dataclass
class Mismatch:
    """An output with wrong elements, beside what was expected and allowed."""

    name: str
    got: Array
    expected: Array
    # Each element's error as a share of `allowed`.
    ratios: Array
    allowed: Array
    # What an element that was never written holds.
    unwritten: Array | None
    # If no element is far out: the root mean square of the errors, over that of rounding.
    scatter: float = 0.0

    def describe(self) -> str:
        wrong = self.ratios > 1
        first = np.unravel_index(int(np.argmax(wrong)), wrong.shape)
        worst = np.unravel_index(int(np.argmax(self.ratios)), wrong.shape)
        count = f"{np.count_nonzero(wrong)} of {wrong.size} elements"
        lines = [f"{self.name}: {count} are wrong"]
        if self.scatter:
            lines[0] += f", and the errors are {self.scatter:.3g} times what rounding explains"
        for label, index in (("first", first), ("worst", worst)):
            got, expected = (
                self._shown(self.got[index]),
                self._shown(self.expected[index]),
            )
            lines.append(
                f"  {label} at {[int(i) for i in index]}: got {got}, expected {expected}, "
                f"allowed {np.nan_to_num(self.allowed[index], posinf=0):.3g}"
            )
        return "\n".join(lines)

    def patterns(self) -> tuple[str, ...]:
        """What the wrong elements have in common: at most one kind of error, and their places."""
        wrong = self.ratios > 1
        with np.errstate(all="ignore"):
            return (*list(self._kinds(wrong))[:1], *_places(wrong))

    def stray_nan(self) -> str:
        """Whether "all" or "some" wrong elements are NaN; empty if none is, or none was written."""
        wrong = self.ratios > 1
        is_nan = np.isnan(widened(self.got[wrong]))
        if not is_nan.any() or self._was_never_written(wrong):
            return ""
        return "all" if is_nan.all() else "some"

    def _was_never_written(self, wrong: Array) -> bool:
        if self.unwritten is None:
            return False
        return bool((bits(self.got) == bits(self.unwritten))[wrong].all())

    def _shown(self, element: Any) -> str:
        value = widened(np.asarray(element)).item()
        digits = 17 if name_of(self.got.dtype) in ("float64", "complex128") else 9
        return str(value) if isinstance(value, int) else f"{value:.{digits}g}"

    def _kinds(self, wrong: Array) -> Iterator[str]:
        if self._was_never_written(wrong):
            # Arithmetic keeps a NaN's bits.
            is_nan = np.isnan(widened(self.got)[wrong]).all()
            yield "never written, or only added to" if is_nan else "never written"
            return
        got, expected = widened(self.got), self.expected
        if not got[wrong].any():
            yield "all zero" if self.unwritten is not None else "all zero, or never written"
        if np.isinf(got[wrong]).all():
            yield "all infinite"
        if got.dtype.kind == "b" or got.size < 4:
            return
        allowed = 2 * np.nan_to_num(self.allowed, posinf=0)
        for label, moved, room in _rearranged(expected, allowed):
            if ((np.abs(got - moved) <= room) | (got == moved)).all() and self.ratios.max() > 4:
                yield label
        finite = np.isfinite(got) & np.isfinite(expected)
        if not finite[wrong].all() or np.count_nonzero(wrong) < 3:
            return
        yield from _arithmetic(got[finite], expected[finite], allowed[finite], wrong[finite])
        dtype = name_of(self.got.dtype)
        if dtype in INTEGERS:
            yield from _integer_rounding(got[wrong], expected[wrong])
            return
        if finite.all():
            yield from _scaled_rows(got, expected, allowed, wrong)
        if wrong[finite].mean() > 0.1:
            yield from _narrow_accuracy(got[finite], expected[finite], dtype)

    def heat_map(self) -> dict[str, Any]:
        """Rows of digits: 0 is within the bound, 1 to 8 count decades over it, 9 is not finite."""
        columns = self.ratios.shape[-1] if self.ratios.ndim else 1
        cells = self.ratios.reshape(-1, columns)
        for axis, most in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
            starts = np.unique(np.arange(most) * cells.shape[axis] // most)
            cells = np.maximum.reduceat(cells, starts, axis=axis)
        decades = np.clip(np.ceil(np.log10(np.maximum(cells, 1))), 0, 8).astype(int)
        levels = np.where(np.isinf(cells), 9, decades)
        rows = ["".join(map(str, row)) for row in levels.tolist()]
        return {"output": self.name, "shape": list(self.ratios.shape), "rows": rows}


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


def _declaration(dtype: str, narrow: str) -> str:
    """The narrowest one that would do: a 16-bit accumulator excuses most faults too."""
    if narrow == "float32":
        return 'declare precision="float32"'
    advice = "declare the error of approximate functions with extra_rtol or extra_atol"
    return f'{advice}, or precision="tf32"' if (dtype, narrow) == ("float32", "float16") else advice


def _rearranged(expected: Array, allowed: Array) -> Iterator[tuple[str, Array, Array]]:
    if expected.ndim > 1 and min(expected.shape[-2:]) > 1:
        flipped = [x.swapaxes(-1, -2).reshape(x.shape) for x in (expected, allowed)]
        yield "transposed", flipped[0], flipped[1]
    for shift in (1, -1):
        yield "shifted by one element", np.roll(expected, shift), np.roll(allowed, shift)


def _places(wrong: Array) -> Iterator[str]:
    """The axes on which every wrong element lies at one end."""
    if np.count_nonzero(wrong) < 2:
        return
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(axis=tuple(a for a in range(wrong.ndim) if a != axis)))
        first, last = int(hit[0]), int(hit[-1])
        end, count = "first" if first == 0 else "last", last + 1 - first
        # A few wrong values may be near the right ones by chance.
        if len(hit) < 0.9 * count or (first == 0) == (last == length - 1):
            continue
        if axis == 0 and wrong.ndim > 1:
            rows = f" (the {end} {count} of {length} rows)" if wrong.ndim == 2 else ""
            yield f"only batch {_range(first, last)}{rows}"
        elif axis == wrong.ndim - 1:
            yield f"only the {end} column" + (f"s ({count} of {length})" if count > 1 else "")
        else:
            yield f"only the {end} {count} of {length} along axis {axis}"


def _range(first: int, last: int) -> str:
    """For a range that reaches one end of its axis."""
    if first:
        return f">= {first}"
    return f"<= {last}" if last else "0"
