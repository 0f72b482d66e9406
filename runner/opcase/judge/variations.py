"""What may be varied in a problem, without leaving what its kernel owes."""

from collections.abc import Iterable

from opcase.judge.problem import Problem
from opcase.ops.kernel import Kernel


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

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def other_data(self) -> Problem | None:
        """The same call on other values, which the reference takes."""
        return None

    def are_other_values_owed(self) -> bool:
        """Whether a kernel must be right on other values. Asked only once it has been wrong."""
        return True

    def movable_inputs(self) -> list[str]:
        """The float inputs that a kernel must follow if their values move a little."""
        return self.problem.oracle.floats

    def whole_ranges(self, with_wide: bool) -> Iterable[tuple[Problem, str]]:
        """With the widest bytes that the op takes, then the widest integers; each in words."""
        return ()

    def neighbours(self, kernel: Kernel, lot: int) -> Iterable[Neighbour]:
        """Calls that the kernel declares, and might take for this one. `lot` chooses the first."""
        return ()

    def forward(self) -> Problem | None:
        """For a backward op: a problem of its forward op, on the inputs that the two share."""
        return None
