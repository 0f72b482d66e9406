"""What may be varied in a problem, without leaving what its kernel owes."""

import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple

from opcase.arrays.dtypes import Array
from opcase.findings import Finding
from opcase.judge.problem import Problem
from opcase.ops.kernel import Kernel


class Variant(NamedTuple):
    """A call that differs from a problem's own in one thing, or in a few that can be parted."""

    # What a kernel lists as `unsupported` to be spared it.
    kind: str
    # Completes "with ...".
    words: str
    # Gives None if the reference does not take it.
    make: Callable[[], Problem | None]
    # Its parts, or a milder form: to find what is to blame, or to try the rest.
    simpler: Callable[[], Iterable["Variant"]] = tuple
    # Whether a kernel must be right on it. Asked only once it has been wrong.
    is_owed: Callable[[Finding], bool] = lambda finding: True
    # Whether it has NaN or infinities, which count only where they have a meaning.
    is_non_finite: bool = False
    # Whether the reference may skip inputs on it that it reads on the problem's own.
    may_leave_unread: bool = False


class Budget(NamedTuple):
    """Which variants a test gets."""

    # Whether the kernel and the run take a kind.
    takes: Callable[[str], bool]
    # Whether it gets more than other data of the same kind. The points of a sweep take turns.
    is_wide: bool = True
    # Whether calls are cheap, so that changes need not share one.
    is_small: bool = True
    is_thorough: bool = False
    # Whether to make sure that a float32 kernel uses all the bits of its inputs.
    doubts_precision: bool = False


class Neighbour:
    """A valid call that is nearly a problem's own."""

    def __init__(self, problem: Problem, difference: str) -> None:
        """`difference` completes "a call with ..."."""
        self.problem, self.difference = problem, difference

    def at_other_sizes(self) -> "tuple[Neighbour, Problem] | None":
        """The same neighbour and the problem itself, both with one axis longer."""
        return None


class Variations:
    """Makes other problems from one, each when it is asked for. This class knows of none.

    Whoever made the problem knows what else is valid, and so gives a subclass beside it.
    """

    # Whether a kernel may raise on values that it was not asked to take.
    may_refuse = True

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def other_data(self) -> Problem | None:
        """The same call on other values, which the reference takes."""
        return None

    def variants(self, budget: Budget) -> Iterable[Variant]:
        return ()

    def free_floats(self) -> list[str]:
        """The inputs that may hold anything where the reference does not read them."""
        return []

    def segments(self) -> list[Array]:
        """For each axis that packs several sequences, their lengths."""
        return []

    def around(self, variant: Problem) -> "Variations":
        """Only what is free in the problem, for one of its variants."""
        other = copy.copy(self)
        other.problem = variant
        return other

    def are_other_values_owed(self) -> bool:
        """Whether a kernel must be right on other values. Asked only once it has been wrong."""
        return True

    def movable_inputs(self) -> list[str]:
        """The float inputs that a kernel must follow if their values move a little."""
        return self.problem.oracle.floats

    def movable_weights(self) -> list[str]:
        """Other float inputs, which a kernel is given but may have kept in another form."""
        return []

    def whole_ranges(self, with_wide: bool) -> Iterable[tuple[Problem, str]]:
        """With the widest bytes that the op takes, then the widest integers; each in words."""
        return ()

    def neighbours(self, kernel: Kernel, lot: int) -> Iterable[Neighbour]:
        """Calls that the kernel declares, and might take for this one. `lot` chooses the first."""
        return ()

    def forward(self) -> Problem | None:
        """For a backward op: a problem of its forward op, on the inputs that the two share."""
        return None
