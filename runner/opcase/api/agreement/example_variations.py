"""What may be varied in an example, of which nothing is known but its values."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from opcase.arrays.neutral import Placed, as_floats, is_whole, same_bits
from opcase.arrays.resident import placed_arrays, updated
from opcase.generate.other_values import other_values
from opcase.judge.problem import Problem
from opcase.judge.variations import Variations


class ExampleVariations(Variations):
    """Weights stay as they are, since a candidate may keep them in a form of its own."""

    def __init__(
        self, problem: Problem, weights: Collection[str], written: Collection[str]
    ) -> None:
        """`written` are the inputs that a call may change."""
        super().__init__(problem)
        self._floats = [name for name in problem.oracle.floats if name not in weights]
        self._written = written

    def movable_inputs(self) -> list[str]:
        return self._floats

    def other_data(self) -> Problem | None:
        return self._other_data

    @cached_property
    def _other_data(self) -> Problem | None:
        inputs = placed_arrays(self.problem.inputs)
        # Whole numbers beside other data are likely to be counts or indices, and 0 and 1 a mask.
        names = [name for name in self._floats if not is_whole(inputs[name])]
        names = names or [n for n in self._floats if not _is_mask(inputs[n])]
        other = self._with_other_values(names)
        return other if names and other.is_valid else None

    def _with_other_values(self, names: Collection[str]) -> Problem:
        inputs = placed_arrays(self.problem.inputs)
        changed = {name: other_values(inputs[name]) for name in names}
        other = self.problem.with_inputs(updated(inputs, changed))
        return replace(other, has_free_ties=True, sibling=self.problem)

    def are_other_values_owed(self) -> bool:
        """Not if the reference ignores an input, as it may a saved mean or log-sum-exp.

        The candidate may count on that input to follow from the others, and nothing says how.
        """
        expected, inputs = self.problem.oracle.exact, placed_arrays(self.problem.inputs)
        for name in self._floats:
            if name not in self._written and not is_whole(inputs[name]):
                other = self._with_other_values([name])
                if other.is_valid and all(
                    same_bits(x, expected[n]) for n, x in other.oracle.exact.items()
                ):
                    return False
        return True


def _is_mask(values: Placed) -> bool:
    wide = as_floats(values)
    return bool(((wide == 0) | (wide == 1)).all())
