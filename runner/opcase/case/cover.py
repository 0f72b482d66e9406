"""Choosing points of a product of axes. A point is its index in the product."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

# A pair of values is given up once this many points that hold it have been rejected.
_TRIES_FOR_A_PAIR = 300


def positions(point: int, lengths: Sequence[int]) -> list[int]:
    """A point's position on each axis. The first axis varies slowest."""
    found = []
    for length in reversed(lengths):
        point, position = divmod(point, length)
        found.append(position)
    return found[::-1]


def _point(chosen: Sequence[int], lengths: Sequence[int]) -> int:
    point = 0
    for position, length in zip(chosen, lengths, strict=True):
        point = point * length + position
    return point


def _shuffled(total: int, key: object) -> Iterator[int]:
    """Every number below `total`, in an order that depends on `key` alone (a lazy Fisher-Yates)."""
    moved: dict[int, int] = {}
    for step in range(total):
        digest = hashlib.blake2b(repr((key, step)).encode()).digest()
        other = step + int.from_bytes(digest, "little") % (total - step)
        yield moved.get(other, other)
        moved[other] = moved.pop(step, step)


def sampled(
    total: int, count: int, seed: int, keep: Callable[[int], bool], tries: int
) -> list[int]:
    kept = filter(keep, itertools.islice(_shuffled(total, seed), tries))
    return sorted(itertools.islice(kept, count))


def pairwise(lengths: Sequence[int], keep: Callable[[int], bool]) -> list[int]:
    """Few kept points that between them hold each pair of values that a kept point can hold.

    Each pair that is still missing starts a point, whose other positions are chosen one axis at a
    time to hold the most missing pairs. If `keep` rejects that point, random ones are tried.
    """
    keep = cache(keep)
    axes = range(len(lengths))
    # Each is (axis, position, later axis, position).
    missing = dict.fromkeys(
        (first, i, second, j)
        for first, second in itertools.combinations(axes, 2)
        for i in range(lengths[first])
        for j in range(lengths[second])
    )

    def gain(chosen: dict[int, int], axis: int, position: int) -> int:
        pairs = (
            (other, at, axis, position) if other < axis else (axis, position, other, at)
            for other, at in chosen.items()
        )
        return sum(pair in missing for pair in pairs)

    def candidates(pair: tuple[int, int, int, int]) -> Iterator[dict[int, int]]:
        fixed = {pair[0]: pair[1], pair[2]: pair[3]}
        free = [axis for axis in axes if axis not in fixed]
        greedy = dict(fixed)
        for axis in free:
            order = _shuffled(lengths[axis], (pair, axis))
            greedy[axis] = max(order, key=partial(gain, greedy, axis))
        yield greedy
        sizes = [lengths[axis] for axis in free]
        for rest in itertools.islice(_shuffled(math.prod(sizes), pair), _TRIES_FOR_A_PAIR):
            yield fixed | dict(zip(free, positions(rest, sizes), strict=True))

    points = []
    for pair in list(missing):
        if pair not in missing:
            continue
        for chosen in candidates(pair):
            if keep(point := _point([chosen[axis] for axis in axes], lengths)):
                points.append(point)
                for first, second in itertools.combinations(axes, 2):
                    missing.pop((first, chosen[first], second, chosen[second]), None)
                break
    return sorted(points)
