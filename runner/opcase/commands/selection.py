"""Which tests run, and in what order, by GoogleTest's rules."""

import fnmatch
import itertools
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opcase.records import Test, split_name

MOST_SEED = 99999


@dataclass(frozen=True)
class Selection:
    """The flags that choose and order tests."""

    filter: str = "*"
    also_run_disabled: bool = False
    shard_index: int = 0
    total_shards: int = 1
    shuffle: bool = False
    seed: int = 1
    # mluop_gtest's --rand_n: this many case files of each op.
    files_per_op: int = 0
    # The expression of -k.
    keywords: str = ""

    def seed_for(self, iteration: int) -> int | None:
        """The seed that shuffles one iteration of a run, if it is shuffled."""
        return (self.seed - 1 + iteration) % MOST_SEED + 1 if self.shuffle else None


def matcher(gtest_filter: str) -> Callable[[str], bool]:
    positive, dash, negative = gtest_filter.partition("-")

    def any_of(patterns: str) -> re.Pattern[str]:
        # fnmatch's translation cannot backtrack without bound. gtest has no character classes.
        listed = (fnmatch.translate(each.replace("[", "[[]")) for each in patterns.split(":"))
        return re.compile("|".join(listed))

    if dash and not positive:
        positive = "*"
    wanted, unwanted = any_of(positive), any_of(negative)
    return lambda name: bool(wanted.match(name)) and not unwanted.match(name)


def is_disabled(name: str) -> bool:
    return "DISABLED_" in name and any(
        part.startswith("DISABLED_") or "/DISABLED_" in part for part in split_name(name)
    )


def this_shard(tests: Sequence[Test], chosen: Selection) -> tuple[list[Test], list[Test]]:
    """The tests to run, and the disabled ones, each of which goes with the next enabled test."""
    enabled, disabled, number = list[Test](), list[Test](), 0
    for test in tests:
        is_ours = number % chosen.total_shards == chosen.shard_index
        if chosen.also_run_disabled or not is_disabled(test.name):
            number += 1
            if is_ours:
                enabled.append(test)
        elif is_ours:
            disabled.append(test)
    return enabled, disabled


def sample_files(tests: Sequence[Test], count: int, seed: int) -> list[Test]:
    chosen, draw = list[Test](), random.Random(seed)
    for _, group in itertools.groupby(tests, lambda test: test.suite):
        of_op = list(group)
        files = sorted({test.file for test in of_op})
        drawn = set(draw.sample(files, min(count, len(files))))
        chosen += [test for test in of_op if test.file in drawn]
    return chosen


def shuffled(tests: Sequence[Test], seed: int) -> list[Test]:
    """Suites, then the tests within each, in the order that gtest gives for the seed."""
    state = seed

    def shuffle(items: list[Any]) -> None:
        nonlocal state
        for last in range(len(items) - 1, 0, -1):
            state = (1103515245 * state + 12345) % 2**31
            other = state % (last + 1)
            items[last], items[other] = items[other], items[last]

    in_order = [list(group) for _, group in itertools.groupby(tests, lambda test: test.suite)]
    suites = list(in_order)
    shuffle(suites)
    for suite in in_order:
        shuffle(suite)
    return [test for suite in suites for test in suite]
