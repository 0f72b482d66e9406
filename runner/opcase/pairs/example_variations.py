"""What may be varied in an example, of which nothing is known but its values."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

from opcase.arrays import neutral
from opcase.generate.vary import domains, floats
from opcase.generate.vary.change import Change, Values
from opcase.generate.vary.derived import derived_variants
from opcase.generate.vary.generator import Generator
from opcase.generate.vary.integers import have_same_results
from opcase.generate.vary.structure import Structure
from opcase.judge.problem import Problem
from opcase.judge.variations import Budget, Neighbour, Variant
from opcase.ops.kernel import Kernel
from opcase.pairs.arguments import parameters_of
from opcase.pairs.pair import Pair

_MOST_SETTINGS_TRIED = 12
# A float below this is an eps, which shows only once it is far larger.
_EPS = 1e-3


class ExampleVariations(Generator):
    """The arguments are free. Of the weights, only ones and zeros are replaced."""

    def __init__(self, problem: Problem, pair: Pair, written: Collection[str]) -> None:
        """`written` are the inputs that a call may change."""
        super().__init__(problem, [name for name in problem.inputs if name not in pair.weights])
        self._pair, self._written = pair, written

    def movable_inputs(self) -> list[str]:
        return self._floats

    def movable_weights(self) -> list[str]:
        return [n for n in self.problem.oracle.floats if n in self._pair.candidate_side.weights]

    def variants(self, budget: Budget) -> Iterator[Variant]:
        yield from super().variants(budget)
        if budget.is_thorough:
            far = itertools.chain(
                domains.far_floats(self._given),
                domains.far_integers(self._integers),
                domains.factors_of_zero(self.problem.call.params),
            )
            found = itertools.chain(
                derived_variants(self.problem, self._noise, self._written, self._variant),
                (self._variant([change]) for change in far),
            )
            yield from (variant for variant in found if budget.takes(variant.kind))

    def _ordinary_floats(self) -> Iterator[Change]:
        given = self._structures
        # Whole numbers beside other data are likely to be counts or indices, and 0 and 1 a mask.
        fractions = [name for name, each in given.items() if not each.is_whole]
        if names := fractions or [name for name, each in given.items() if not each.is_mask]:
            yield Change(
                "fresh-data", "other data at the same addresses", partial(self._fresh, names)
            )
        has_data = bool({*fractions} - self.problem.call.op.incoming_gradients)
        for name, each in given.items():
            if each.constant is not None:
                is_signed = not (has_data or each.constant)
                yield _for_a_constant("placeholders", name, each, is_signed=is_signed)
            elif not has_data and each.is_whole and not each.is_mask:
                shrunk = partial(_one, name, partial(floats.shrunk, each))
                yield Change("placeholders", f"fractions in {name}", shrunk)
        for name in self.movable_weights():
            if (each := Structure(self._values[name])).constant is not None:
                # Training may make a gain negative, and never a variance or a quantiser's scale.
                is_signed = not each.constant or self._pair.is_trained(name)
                yield _for_a_constant("weights", name, each, is_signed=is_signed)

    def _fresh(self, names: Collection[str], values: Values) -> Values:
        return {name: floats.fresh(self._structures[name]) for name in names}

    def _defaults(self) -> Iterable[object]:
        side = self._pair.candidate_side
        held = side.holdings.values().values() if side.holdings else ()
        return [*(each.default for each in parameters_of(side.function)), *held]

    def _is_owed(self, kind: str) -> bool:
        if kind == "weights":
            return not self._pair.candidate_has_own_tensors()
        if kind in ("indices", "lengths", "minus-one"):
            return not any(map(self._is_ignored, self._integer_names))
        return self.are_other_values_owed()

    def are_other_values_owed(self) -> bool:
        """Not if the reference ignores an input, as it may a saved mean or log-sum-exp.

        The candidate may count on that input to follow from the others, and nothing says how.
        """
        names = (name for name, each in self._structures.items() if not each.is_whole)
        return not any(self._is_ignored(name) for name in names if name not in self._written)

    def _is_ignored(self, name: str) -> bool:
        values = self._values[name]
        if name in self._structures:
            other = floats.fresh(self._structures[name])
        else:
            xp = neutral.namespace(values)
            other = xp.zeros_like(values) if values.any() else xp.ones_like(values)
        changed = None if neutral.same_bits(values, other) else self._attempt({name: other})
        return changed is not None and have_same_results(changed, self.problem)

    def neighbours(self, kernel: Kernel, lot: int) -> Iterator[Neighbour]:
        """With another value of one setting, which changes the result and not its shape."""
        call = self.problem.call
        # A kernel may take the length of a row, or of a tensor, from a setting that equals it.
        sizes = {n for t in call.inputs.values() for n in (*t.shape[-1:], t.size) if n > 3}
        settings = {n: x for n, x in call.params.items() if type(x) is not int or x not in sizes}
        for name, now in itertools.islice(settings.items(), _MOST_SETTINGS_TRIED):
            for value in _other_settings(now):
                other = self._attempt({name: value})
                if other and self._is_neighbour(other):
                    yield Neighbour(other, f"{name}={value!r}")
                    break

    def _is_neighbour(self, other: Problem) -> bool:
        """A setting that the reference ignores, such as a block's size, may have few valid values.

        One that makes it random or makes it write, as `training` may, is another op.
        """
        if not other.may_stand_in_for(self.problem) or have_same_results(other, self.problem):
            return False
        is_random = self.problem.call.op.random or not other.oracle.is_repeatable
        return not is_random and other.oracle.written_inputs() <= {*self._written}


def _other_settings(now: Any) -> list[Any]:
    """Other values for a scalar. Never 0, which may mean "none" to only one of the callables."""
    if isinstance(now, bool):
        return [not now]
    if isinstance(now, int):
        return [value for value in (now + 1, now - 1, 2 * now) if value and value != now]
    return [now * 1024 if 0 < abs(now) < _EPS else now / 2 or 0.25]


def _for_a_constant(kind: str, name: str, given: Structure, *, is_signed: bool) -> Change:
    """They get no negative values where the reference takes none."""
    values = partial(floats.for_a_constant, given, is_signed=is_signed)
    milder = _for_a_constant(kind, name, given, is_signed=False) if is_signed else None
    words = f"other values than {given.constant:g} in {name}"
    return Change(kind, words, partial(_one, name, values), milder)


def _one(name: str, make: Any, values: Values) -> Values:
    return {name: make()}
