"""Putting a wrong output into words, and into a heat map, with little of it leaving its device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import Array, widened
from opcase.arrays.neutral import Placed, namespace, to_host
from opcase.judge.patterns import kinds_of_error

NEVER_WRITTEN = "never written"
_MAP_ROWS, _MAP_COLUMNS = 32, 64
# The elements that are brought from a device to look for a pattern in.
_EXCERPT = 1 << 13


@dataclass
class Mismatch:
    """An output with wrong elements, beside what was expected and allowed."""

    name: str
    got: Placed
    expected: Placed
    # Each element's error as a share of `allowed`.
    ratios: Placed
    allowed: Placed
    # What an element that was never written holds.
    unwritten: Placed | None
    # If no element is far out: the root mean square of the errors, over that of rounding.
    scatter: float = 0.0

    def __post_init__(self) -> None:
        self._xp, self._wrong = namespace(self.ratios), self.ratios > 1
        self._count = int(self._xp.count_nonzero(self._wrong))

    def describe(self) -> str:
        xp, shape = self._xp, tuple(self.ratios.shape)
        lines = [f"{self.name}: {self._count} of {neutral.size(self.ratios)} elements are wrong"]
        if self.scatter:
            lines[0] += f", and the errors are {self.scatter:.3g} times what rounding explains"
        for label, sizes in (("first", xp.astype(self._wrong, xp.uint8)), ("worst", self.ratios)):
            index = tuple(map(int, np.unravel_index(int(xp.argmax(sizes)), shape)))
            got, expected = self._shown(self.got[index]), self._shown(self.expected[index])
            allowed = np.nan_to_num(float(self.allowed[index]), posinf=0)
            lines.append(
                f"  {label} at {list(index)}: got {got}, expected {expected}, allowed {allowed:.3g}"
            )
        return "\n".join(lines)

    def _shown(self, element: Any) -> str:
        value = widened(neutral.glimpse(element)).item()
        digits = 17 if neutral.dtype_name(self.got) in ("float64", "complex128") else 9
        return str(value) if isinstance(value, int) else f"{value:.{digits}g}"

    def patterns(self) -> tuple[str, ...]:
        """What the wrong elements have in common: at most one kind of error, and their places."""
        with np.errstate(all="ignore"):
            kind = next(self._kinds(), None)
        places = _places(self._wrong) if self._count > 1 else ()
        return (*filter(None, [kind]), *places)

    def stray_nan(self) -> str:
        """Whether "all" or "some" wrong elements are NaN; empty if none is, or none was written."""
        count = self._among_wrong(self._wide != self._wide)
        if not count or self._was_never_written:
            return ""
        return "all" if count == self._count else "some"

    @cached_property
    def _wide(self) -> Placed:
        return neutral.widened(self.got)

    def _among_wrong(self, mask: Placed) -> int:
        return int(self._xp.count_nonzero(neutral.like(mask, self._wrong) & self._wrong))

    @cached_property
    def _was_never_written(self) -> bool:
        if self.unwritten is None:
            return False
        is_same = neutral.bits(self.got) == neutral.bits(neutral.like(self.unwritten, self.got))
        return self._among_wrong(is_same) == self._count

    def _kinds(self) -> Iterator[str]:
        got, dtype = self._wide, neutral.dtype_name(self.got)
        if self._was_never_written:
            # Arithmetic keeps a NaN's bits.
            is_nan = self._among_wrong(got != got) == self._count
            yield f"{NEVER_WRITTEN}, or only added to" if is_nan else NEVER_WRITTEN
        if not self._among_wrong(got != 0):
            yield "all zero" if self.unwritten is not None else "all zero, or never written"
        if self._among_wrong(self._xp.isinf(got)) == self._count:
            yield "all infinite"
        if dtype == "bool" or neutral.size(got) < 4:
            return
        allowed = 2 * neutral.finite_or_zero(self.allowed)
        if neutral.largest(self.ratios) > 4:
            yield from _rearrangements(got, self.expected, allowed)
        yield from kinds_of_error(*self._excerpt(got, self.expected, allowed, self._wrong), dtype)

    def _excerpt(self, *arrays: Placed) -> tuple[Array, Array, Array, Array]:
        """Of a large tensor, some of the rows that have wrong elements."""
        xp, part = self._xp, arrays
        if not neutral.is_on_host(self.ratios) and neutral.size(self.ratios) > _EXCERPT:
            length = self.ratios.shape[-1]
            wrong = self._wrong.reshape(-1, length)
            (rows,) = xp.nonzero(xp.any(wrong, axis=1))
            rows = rows[:: -(-len(rows) // max(_EXCERPT // length, 2))]
            start = int(xp.argmax(xp.astype(wrong[rows[0]], xp.uint8))) * (length > _EXCERPT)
            part = tuple(x.reshape(-1, length)[rows, start : start + _EXCERPT] for x in arrays)
        got, expected, allowed, wrong = map(to_host, part)
        return got, expected, allowed, wrong

    def heat_map(self) -> dict[str, Any]:
        """Rows of digits: 0 is within the bound, 1 to 8 count decades over it, 9 is not finite."""
        cells = self.ratios.reshape(-1, self.ratios.shape[-1] if self.ratios.ndim else 1)
        for most in (_MAP_ROWS, _MAP_COLUMNS):
            if len(cells) > most:
                ends = pairwise(at * len(cells) // most for at in range(most + 1))
                cells = self._xp.stack([self._xp.max(cells[a:b], axis=0) for a, b in ends])
            cells = cells.T
        cells = to_host(cells)
        decades = np.clip(np.ceil(np.log10(np.maximum(cells, 1))), 0, 8).astype(int)
        levels = np.where(np.isinf(cells), 9, decades)
        rows = ["".join(map(str, row)) for row in levels.tolist()]
        return {"output": self.name, "shape": list(self.ratios.shape), "rows": rows}


def _rearrangements(got: Placed, expected: Placed, allowed: Placed) -> Iterator[str]:
    xp = namespace(got)

    def fits(values: Placed, moved: Placed, room: Placed) -> bool:
        return bool(xp.all((xp.abs(values - moved) <= room) | (values == moved)))

    if expected.ndim > 1 and min(expected.shape[-2:]) > 1:
        flipped = [xp.matrix_transpose(x) for x in (expected, allowed)]
        if fits(got.reshape(flipped[0].shape), *flipped):
            yield "transposed"
    got, expected, allowed = (x.reshape(-1) for x in (got, expected, allowed))
    for ours, theirs in ((slice(1, None), slice(-1)), (slice(-1), slice(1, None))):
        parts = got[ours], expected[theirs], allowed[theirs]
        if fits(*(x[:64] for x in parts)) and fits(*parts):
            yield "shifted by one element"


def _places(wrong: Placed) -> Iterator[str]:
    """The axes on which every wrong element lies at one end."""
    for axis, length in enumerate(wrong.shape):
        hit = neutral.true_along(wrong, axis)
        first, last = int(hit[0]), int(hit[-1])
        end, count = "first" if first == 0 else "last", last + 1 - first
        # A few wrong values may be near the right ones by chance, and so may all that are spared.
        gaps = count - len(hit)
        if gaps > 0.1 * count or gaps >= length - count or (first == 0) == (last == length - 1):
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
