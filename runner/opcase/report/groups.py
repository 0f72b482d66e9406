"""Failures that are alike, and what sets them apart from the other tests of their kernel."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from opcase.records import Result

# A name and its value, such as ("opt_boundary", "int64").
Trait = tuple[str, str]
# Fewer failures may share a trait by chance.
_FEWEST_WITH_A_PATTERN = 3
_MOST_CHANCE = 0.05
# Pairs are tried among this many shared traits.
_MOST_PAIRED = 24


@dataclass
class Group:
    """The failures of one kernel that have one symptom."""

    first: Result
    shared: set[Trait]
    failed: int = 0
    # Of the kernel's tests that ran: how many there are, and how many have a shared trait or two.
    ran: int = 0
    # Those that have only their sweep's values for traits, as after a crash.
    undescribed: int = 0
    having: Counter[tuple[Trait, ...]] = field(default_factory=Counter)

    @property
    def kernel(self) -> str:
        return "/".join(filter(None, (self.first.op, self.first.backend)))

    def count(self, result: Result) -> None:
        self.ran += 1
        self.undescribed += "traits" not in result.extras
        traits = sorted(self.shared & _traits(result))
        self.having.update((trait,) for trait in traits)
        self.having.update(itertools.combinations(traits[:_MOST_PAIRED], 2))

    def describe(self) -> str:
        return f"{self.failed} failed{self._pattern()}: {_symptom(self.first)}"

    def _pattern(self) -> str:
        if self.failed == self.ran:
            return ", all that ran" if self.failed > 1 else ""
        if self.failed < _FEWEST_WITH_A_PATTERN or not self.having:
            return f" of {self.ran}"
        traits = min(self.having, key=lambda each: (self.having[each], len(each), each))
        words = " and ".join(" ".join(trait) for trait in traits)
        if self.having[traits] == self.failed:
            return f", all and only those with {words}"
        if self._chance(traits) <= _MOST_CHANCE:
            return f" of the {self.having[traits]} with {words}, and no others"
        return f" of {self.ran}"

    def _chance(self, traits: tuple[Trait, ...]) -> float:
        """That so many failures, placed at random, would all have these traits."""
        having, is_swept = self.having[traits], all(name in self.first.point for name, _ in traits)
        known = self.ran if is_swept else max(self.ran - self.undescribed, having)
        return math.prod((having - n) / (known - n) for n in range(self.failed))


def failure_groups(results: Callable[[], Iterable[Result]]) -> list[Group]:
    """The largest first. `results` is read twice, so that they need not be in memory."""
    by_kernel: dict[tuple[str, str], dict[str, Group]] = {}
    for result in results():
        if result.status == "failed":
            groups = by_kernel.setdefault((result.op, result.backend), {})
            group = groups.setdefault(_symptom(result), Group(result, _traits(result)))
            group.failed += 1
            group.shared &= _traits(result)
    for result in results():
        if result.status != "skipped":
            for group in by_kernel.get((result.op, result.backend), {}).values():
                group.count(result)
    found = [group for groups in by_kernel.values() for group in groups.values()]
    return sorted(found, key=lambda group: -group.failed)


def _traits(result: Result) -> set[Trait]:
    return set((result.point | result.extras.get("traits", {})).items())


def _symptom(result: Result) -> str:
    return result.extras.get("symptom", result.cause)
