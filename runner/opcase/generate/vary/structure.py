"""What the author of some floats evidently built into them, which a variation must keep.

Each structure is first looked for in a glimpse, so that ordinary data costs no whole pass.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcase.arrays import neutral
from opcase.arrays.dtypes import DTYPES, Array, float_limits, is_whole, widened
from opcase.arrays.neutral import Placed, namespace

_GLIMPSE = 256
_LONGEST_LINE = 1024
# Fewer values say nothing of how they were made.
_FEWEST = 6
# So many values are seldom in order by chance.
_SURELY_SORTED = 6
# A row this short may be a record, such as a box's corners.
_LONGEST_RECORD = 8
_FEWEST_RECORDS = 10
# More zeros than this share are no accident of rounding.
_MOST_ZEROS = 0.05


class Norm(NamedTuple):
    """Along an axis, the sum of these powers is 1. Without a power, that of the exponentials."""

    axis: int
    power: int | None

    def totals(self, values: Placed) -> Placed:
        xp = namespace(values)
        terms = xp.abs(values) ** self.power if self.power else xp.abs(xp.exp(values))
        return xp.sum(terms, axis=self.axis, keepdims=True)

    def imposed_on(self, values: Placed) -> Placed:
        xp, sums = namespace(values), self.totals(values)
        sums = xp.where(sums == 0, 1.0, sums)
        return values / sums ** (1 / self.power) if self.power else values - xp.log(sums)


class Structure:
    """The traits of one float tensor that has elements."""

    def __init__(self, values: Placed) -> None:
        self.values, self.dtype = values, neutral.dtype_name(values)
        self._seen = widened(neutral.sample(values, _GLIMPSE))

    @cached_property
    def _wide(self) -> Placed:
        return neutral.widened(self.values, single=DTYPES[self.dtype].part.bits <= 16)

    @cached_property
    def _lines(self) -> dict[int, Array]:
        """For each axis that has a length, the start of the last line along it."""
        shape = self.values.shape
        return {
            axis: self._glimpse(
                *(slice(_LONGEST_LINE) if a == axis else -1 for a in range(len(shape)))
            )
            for axis in reversed(range(len(shape)))
            if shape[axis] > 1
        }

    def _glimpse(self, *index: object) -> Array:
        return widened(neutral.glimpse(self.values[index]))

    @cached_property
    def constant(self) -> float | None:
        """Its one value, if it has only one."""
        first = self._seen[0]
        is_so = (self._seen == first).all() and np.isfinite(first) and first.imag == 0
        return float(first.real) if is_so and bool((self._wide == first.item()).all()) else None

    @cached_property
    def is_whole(self) -> bool:
        return is_whole(self._seen) and neutral.is_whole(self.values)

    @property
    def is_mask(self) -> bool:
        return self.is_whole and bool(((self._wide == 0) | (self._wide == 1)).all())

    @cached_property
    def is_signed(self) -> bool:
        """Whether it spreads to both sides of zero."""
        seen = self._seen.real[np.isfinite(self._seen)]
        return bool(seen.size and seen.min() < 0 < seen.max() and abs(seen.mean()) < seen.std())

    @property
    def is_as_rand_gives(self) -> bool:
        """From about 0 to about 1, which is more often a habit than a need."""
        seen = self._seen.real
        return bool(0 <= seen.min() < 0.25 and 0.7 < seen.max() <= 1.125)

    @property
    def is_a_size(self) -> bool:
        """Whether it has one sign, and is no share of 1, whose logarithm a kernel may take."""
        seen = self._seen.real
        has_one_sign = seen.max() <= 0 or (seen.min() >= 0 and not 0.25 < seen.max() <= 1)
        return bool(has_one_sign) and self.is_noise

    @cached_property
    def norm(self) -> Norm | None:
        """Of unit vectors, of probabilities, or of their logarithms."""
        room = max(4 * float_limits(self.dtype)[0], 1e-5)

        def are_ones(sums: Placed) -> bool:
            return bool(((sums == 0) | (abs(sums - 1) <= room)).all())

        for axis, line in self._lines.items():
            is_cut = len(line) < self.values.shape[axis]
            for power in (2, 1, None):
                with np.errstate(all="ignore"):
                    start = Norm(0, power).totals(line)
                    may_be = start[0] < 1 + room if is_cut else are_ones(start)
                    if may_be and are_ones(Norm(axis, power).totals(self._wide)):
                        return Norm(axis, power)
        return None

    @property
    def _is_square(self) -> bool:
        shape = self.values.shape
        return len(shape) > 1 and bool(shape[-1] == shape[-2] > 1)

    @cached_property
    def is_symmetric(self) -> bool:
        """Such a matrix is often positive definite too."""

        def is_so(part: Placed) -> bool:
            mirrored = namespace(part).conj(part.swapaxes(-1, -2))
            return bool((abs(part - mirrored) <= 1e-5 * abs(part)).all())

        if not self._is_square:
            return False
        first = (0,) * (self.values.ndim - 2)
        return is_so(self._glimpse(*first, slice(4), slice(4))) and is_so(self._wide)

    @cached_property
    def has_unit_diagonal(self) -> bool:
        if not self._is_square or self._glimpse(*(slice(1),) * self.values.ndim).item() != 1:
            return False
        return bool((namespace(self._wide).linalg.diagonal(self._wide) == 1).all())

    @property
    def is_orthogonal(self) -> bool:
        if not (self._is_square and self.norm and self.norm.power == 2):
            return False
        across = Norm(self.values.ndim - 2, 2).totals(self._wide)
        return bool((abs(across - 1) < 1 / 32).all())

    @property
    def has_powers_of_two(self) -> bool:
        def is_so(part: Placed) -> bool:
            with np.errstate(all="ignore"):
                powers = neutral.finite_or_zero(namespace(part).log2(abs(part)))
            return bool((powers == powers.round()).all())

        return is_so(self._seen) and is_so(self._wide)

    @cached_property
    def is_ordered(self) -> bool:
        """Whether it is sorted along an axis, or one column is always below another."""
        for line in self._lines.values():
            steps = np.diff(line.real)
            if len(line) >= _SURELY_SORTED and ((steps >= 0).all() or (steps <= 0).all()):
                return True
        width = self.values.shape[-1] if self.values.ndim > 1 else 0
        if not 1 < width <= _LONGEST_RECORD or neutral.size(self.values) < _FEWEST_RECORDS * width:
            return False
        rows = widened(neutral.glimpse(self.values.reshape(-1, width)[:_GLIMPSE])).real
        return bool((rows[:, :, None] < rows[:, None]).all(axis=0).any())

    @cached_property
    def _repetitions(self) -> set[str]:
        """As a rotary table has in its halves, or grouped heads that were copied out."""
        found = set()
        for axis, line in self._lines.items():
            sizes, half = np.abs(line), len(line) // 2
            if np.array_equal(sizes[:half], sizes[half : 2 * half]):
                found.add(f"halves along {axis}")
            if np.array_equal(sizes[: 2 * half : 2], sizes[1::2]):
                found.add(f"pairs along {axis}")
        return found

    @cached_property
    def is_scalable(self) -> bool:
        """Whether one factor for all of it keeps whatever it has."""
        is_real = self._seen.dtype.kind == "f" and DTYPES[self.dtype].bits >= 16
        if not is_real or self._seen.size < _FEWEST or self.is_whole:
            return False
        return not (self.norm or self.has_unit_diagonal)

    @property
    def is_full(self) -> bool:
        """Whether it has no part of zeros or infinities, as a triangle or a mask has."""
        return bool(np.isfinite(self._seen).all() and np.mean(self._seen == 0) <= _MOST_ZEROS)

    @property
    def arrangement(self) -> set[str]:
        """The traits that depend on which value lies where."""
        traits = ("is_symmetric", "is_ordered", "has_unit_diagonal")
        return {trait for trait in traits if getattr(self, trait)} | self._repetitions

    @cached_property
    def is_noise(self) -> bool:
        """Whether it has no structure at all, apart perhaps from its sign."""
        return self.is_full and self.is_scalable and not self.arrangement
