"""Calling the candidate or the reference on named inputs, and seeing all that the call leaves."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from opcase.pairs.arguments import Key
from opcase.pairs.example import Example
from opcase.pairs.structure import Place, leaves, results_in

if TYPE_CHECKING:
    from opcase.pairs.holdings import Holdings, Snapshot

# The first key of a place that a call leaves a value in. The others lead to it from there.
RESULT, ARGUMENT, HELD, MEMORY = "result", "argument", "held", "memory"


class Aftermath(NamedTuple):
    """What stood in each place before a call, and after it."""

    before: dict[Place, Any]
    after: dict[Place, Any]


class Side:
    """One of the two callables."""

    def __init__(
        self, function: Callable[..., Any], example: Example, holdings: "Holdings | None"
    ) -> None:
        self.function, self._example, self.holdings = function, example, holdings
        # For each input that takes the place of a tensor that it holds, its name for that.
        self.weights: dict[str, str] = {}
        # For all that it holds and that the other side may have too, the name that both use.
        self.common_names: dict[str, str] = {}
        # Whether each call starts from its modules as the caller gave them, with no caches.
        self.starts_afresh = False
        # Whether the latest such call changed them.
        self.had_changed = False
        self._as_given: Snapshot | None = None

    @property
    def is_changed_by_a_call(self) -> bool:
        """Whether each call gives it weights or resets it, which two threads cannot do at once."""
        return bool(self.weights) or (self.starts_afresh and self._as_given is not None)

    def is_lasting(self, place: Place) -> bool:
        """Whether a tensor that it holds is a weight or state, as against perhaps a cache."""
        assert self.holdings
        return self.holdings.held[self.weights[place[1]]].is_lasting

    def take_snapshot(self) -> None:
        if self.holdings and self.holdings.has_modules:
            self._as_given = self.holdings.snapshot(set(self.weights.values()))

    def restore(self) -> bool:
        """Leave its modules as the caller gave them. Returns whether they were not so."""
        return bool(self._as_given and self._as_given.restore())

    def call(
        self, inputs: Mapping[str, Any], buffers: Mapping[Key, Any] = {}, /, **keywords: Any
    ) -> Aftermath:
        with self.holding(inputs):
            return self.call_again(inputs, buffers, **keywords)

    def call_again(
        self, inputs: Mapping[str, Any], buffers: Mapping[Key, Any] = {}, /, **keywords: Any
    ) -> Aftermath:
        """Within `holding`, and with its modules as the last call left them."""
        arguments, tensors = self._example.around(inputs)
        before = self._state(arguments, tensors)
        returned = results_in(self._example.given.call(self.function, arguments, buffers, keywords))
        results = {(RESULT, *place): value for place, value in returned.items()}
        return Aftermath(before, results | self._state(arguments, tensors))

    @contextmanager
    def holding(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        if not (self.holdings and (self.weights or self._as_given)):
            yield
            return
        from opcase.pairs.weights import laid_out_as

        held = self.holdings.held
        weights = {own: laid_out_as(held[own], inputs[n]) for n, own in self.weights.items()}
        # The two sides may share a module, in which the other has left its caches.
        left = self._as_given.again() if self._as_given and self.starts_afresh else None
        try:
            if left:
                self.restore()
            with self.holdings.holding(weights):
                yield
        finally:
            if left:
                self.had_changed = left.restore()

    def _state(self, arguments: tuple[Any, ...], tensors: Mapping[str, Any]) -> dict[Place, Any]:
        state = {(ARGUMENT, *place): value for place, value in leaves(arguments).items()}
        state |= {(MEMORY, whole): tensors[whole] for whole, _ in self._example.views.values()}
        if self.holdings and self.common_names:
            values = self.holdings.values()
            state |= {(HELD, name): values[own] for own, name in self.common_names.items()}
        return state
