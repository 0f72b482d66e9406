"""Calls that between them have any three values of parameters, dtypes, layouts and options."""

import hashlib
import itertools
import random
from collections.abc import Iterator

from opcase.case.recipe import Recipe
from opcase.generate.space import Space, Variation

_STRENGTH = 3
# Covering stops here, with the triples that are left being those of the largest factors.
_MOST_CALLS = 300
# Each call is the best of this many random ones.
_CANDIDATES = 12
# So many rounds in a row that add nothing mean that the rest is invalid.
_MOST_IDLE_ROUNDS = 8

# For each factor, the position of its value. 0 is the start's own.
_Picks = tuple[int, ...]


def variations(space: Space) -> Iterator[Variation]:
    factors, chance = space.factors, random.Random(space.op.name)
    covered: set[tuple[tuple[int, int], ...]] = set()

    def new_in(picks: _Picks) -> set[tuple[tuple[int, int], ...]]:
        return set(itertools.combinations(enumerate(picks), min(_STRENGTH, len(picks)))) - covered

    calls = idle = 0
    while factors and calls < _MOST_CALLS and idle < _MOST_IDLE_ROUNDS:
        # Only random() is promised to give the same numbers in every Python.
        drawn = [
            tuple(int(chance.random() * (len(factor) + 1)) for factor in factors)
            for _ in range(_CANDIDATES)
        ]
        picks, recipe = _as_far_as_valid(space, max(drawn, key=lambda each: len(new_in(each))))
        if not (gained := new_in(picks)):
            idle += 1
            continue
        covered |= gained
        calls, idle = calls + 1, 0
        chosen = (factor[at - 1].words for factor, at in zip(factors, picks, strict=True) if at)
        words = ", ".join(chosen) or "its defaults"
        digest = hashlib.blake2b(words.encode(), digest_size=4).hexdigest()
        yield Variation(f"combination {digest}", words, recipe)


def _as_far_as_valid(space: Space, picks: _Picks) -> tuple[_Picks, Recipe]:
    """All the values if they go together. Otherwise each that goes with those before it."""
    choices = {i: space.factors[i][at - 1] for i, at in enumerate(picks) if at}
    whole = space.start
    for choice in choices.values():
        whole = choice.apply(whole)
    if space.admits(whole):
        return picks, whole
    recipe, kept = space.start, [0] * len(picks)
    for index, choice in choices.items():
        if space.admits(changed := choice.apply(recipe)):
            recipe, kept[index] = changed, picks[index]
    return tuple(kept), recipe
