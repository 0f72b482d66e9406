"""Changing each step of a reference as it runs, to learn what its formula does with errors.

Moving the inputs shows how sensitive the op is. It does not show what the op's formula loses on
the way: 1 - tanh(x)² hardly depends on a large x, yet rounding tanh(x) destroys it. So each adapter
can watch a reference compute, and hand every arithmetic step to a `Disturbance`.

A whole sum is one step. Only the steps that depend on an input are handed over, and what is
computed from positions or constants alone is an *outsider*.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import zip_longest
from typing import Any, NamedTuple

from opcase.arrays.dtypes import INTEGERS, Array
from opcase.arrays.neutral import Placed, dtype_name
from opcase.arrays.slicing import Slicer


class Kind(Enum):
    """What a step does, as far as its rounding depends on that."""

    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    SUM = auto()
    # Of matrices, or an outer product.
    PRODUCT = auto()
    CONVOLUTION = auto()
    EXPONENTIAL = auto()
    # Any other function of each element.
    FUNCTION = auto()
    # A function of many elements whose steps are not known, such as an FFT or a solver.
    ROUTINE = auto()


# The steps that tensor cores compute.
PRODUCTS = frozenset({Kind.PRODUCT, Kind.CONVOLUTION})


class Origin(NamedTuple):
    """What is known of how a traced array came about."""

    # Whether it depends on an input that is called narrow.
    is_narrow: bool
    # Whether it holds only the inputs' own values, which no step has computed.
    is_input: bool = False
    # The additions in a row that it has been through. Many make it an accumulator.
    additions: int = 0
    # Whether it holds the products of two arrays, so that its sum is a dot product.
    has_products: bool = False


def merged(origins: Iterable[Origin | None]) -> Origin:
    """The origin of an array whose values are chosen from these. At least one is traced."""
    first, *others = filter(None, origins)
    for other in others:
        first = Origin(
            first.is_narrow or other.is_narrow,
            first.is_input and other.is_input,
            max(first.additions, other.additions),
            first.has_products or other.has_products,
        )
    return first


class Step:
    """One operation, with its operands: arrays, numbers and settings."""

    __slots__ = ("kind", "operands", "origin", "origins")

    def __init__(self, kind: Kind, operands: list[Any], origins: list[Origin | None]) -> None:
        """`origins` has None for each operand that is not traced."""
        is_narrow, _, additions, has_products = merged(origins)
        if kind is Kind.MULTIPLY:
            if len(origins) == 2 and _multiplies_two_arrays(operands, origins):
                has_products = True
                kind = Kind.PRODUCT if _is_outer(*operands) else kind
        elif kind is Kind.ADD:
            additions, has_products = additions + 1, False
        elif kind is not Kind.DIVIDE:
            additions, has_products = 0, False
        self.kind, self.operands, self.origins = kind, operands, origins
        # That of the result.
        self.origin = Origin(is_narrow, False, additions, has_products and kind is not Kind.PRODUCT)


def _multiplies_two_arrays(operands: list[Any], origins: list[Origin | None]) -> bool:
    """As a product of matrices does when it is spelt out. The terms of a loss do not count."""
    (first, second), (ours, theirs) = operands, origins
    if not (ours and theirs) or first is second:
        return False
    if first.shape == second.shape:
        return (ours.is_narrow and ours.is_input) or (theirs.is_narrow and theirs.is_input)
    return all(x.ndim and dtype_name(x) not in INTEGERS for x in operands)


def _is_outer(first: Placed, second: Placed) -> bool:
    """Whether each is spread along an axis of the other."""
    pairs = list(zip_longest(reversed(first.shape), reversed(second.shape), fillvalue=1))
    return any(a < b for a, b in pairs) and any(a > b for a, b in pairs)


class Disturbance:
    """What happens to the floats of a traced run. This one leaves them alone."""

    def operand(self, values: Placed, at: int, step: Step) -> Placed:
        """What a step gets instead of the float array at that place, which must stay as it is."""
        return values

    def constant(self, value: float, step: Step) -> float:
        """What it gets instead of a plain number."""
        return value

    def change(self, result: Placed, step: Step) -> None:
        """Changes a float array that a step has given, in place."""


class Ranking(NamedTuple):
    """A sort or a top-k that promises no order among equal values."""

    values: Array
    origin: Origin | None
    axis: int
    is_descending: bool
    # Where it promises no order at all within the parts of its result: where each later one starts.
    parts: tuple[int, ...] = ()


# Gives all the positions along the axis, in order.
TieBreak = Callable[[Ranking], Array]


@dataclass
class Notes:
    """What the runs of one reference on one call have shown of it."""

    # Whether a traced float decides something, or is rounded to a coarse code.
    has_thresholds: bool = False
    # Whether a sort promises no order among equals.
    has_free_order: bool = False
    has_outsiders: bool = False
    # Whether some part may compute unseen: out of the trace, or in float32 when given float64.
    is_opaque: bool = False
    # Whether it may call compiled code, which could crash on shapes that do not go together.
    may_use_pointers: bool = False
    # The types of its casts that are a part of the function.
    kept_casts: set[str] = field(default_factory=set)
    # The kinds of product to which the user's settings give less than float32, with their type.
    reduced_products: dict[Kind, str] = field(default_factory=dict)
    # For each place in its code that asks for the limits of a dtype: the dtype, as it is written.
    asked_limits: dict[Any, Any] = field(default_factory=dict)
    # It knows which runs do not fit in memory, and how to cut them.
    slicer: Slicer = field(default_factory=Slicer)
    # False once it has computed in float64 as it stands, in steps that no float could change.
    needs_watching: bool | None = None

    def for_other_values(self, has_same_integers: bool) -> "Notes":
        """What holds for the same call on other values, and need not be learnt again."""
        return Notes(
            reduced_products=self.reduced_products,
            asked_limits=self.asked_limits,
            slicer=self.slicer,
            needs_watching=self.needs_watching if has_same_integers else None,
        )

    @property
    def has_left_the_trace(self) -> bool:
        """Values that have left the trace come back as outsiders."""
        return self.is_opaque and self.has_outsiders
