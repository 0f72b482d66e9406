"""Putting changes together into the calls that a kernel gets."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from opcase.arrays.dtypes import INTEGERS, Array, float_limits, integer_limits
from opcase.arrays.neutral import to_host
from opcase.arrays.resident import Resident, placed_arrays
from opcase.arrays.spec import as_stored, overlaps
from opcase.faults import IfValid
from opcase.findings import IN_PADDING, MODIFIED, Finding
from opcase.generate.choices import by_turns
from opcase.generate.vary import extremes, floats, indices, lengths, markers, masks
from opcase.generate.vary.change import Change, Values
from opcase.generate.vary.integers import Integers, have_same_results
from opcase.generate.vary.structure import Structure
from opcase.judge.measure.sizes import peak_of
from opcase.judge.problem import Problem
from opcase.judge.variations import Budget, Variant, Variations

# Calls with other lengths, for each input that may hold some.
_LENGTH_CALLS = 4
_MOST_LENGTH_CALLS = 8
# A result has room in its type if this many times its size would fit too.
_ROOM = 16
# A result that grows by more has no digits left, as the inverse of a large triangle has none.
_MOST_GROWTH = 2.0**28
# What these kinds of change bring out shows in any rows. Others may be the first real test of all.
_SPOT_CHECKED = {"fresh-data", "signs", "large-values", "small-values", "close-rows", "low-bits"}


class Generator(Variations):
    """Varies the inputs that a subclass says are free."""

    def __init__(self, problem: Problem, free: Sequence[str]) -> None:
        super().__init__(problem)
        inputs = problem.call.inputs
        free = [n for n in free if inputs[n].size and n not in problem.call.shared_inputs]
        self._floats = [name for name in free if inputs[name].dtype not in INTEGERS]
        self._integer_names = [name for name in free if inputs[name].dtype in INTEGERS]
        self._values: Values = {**placed_arrays(problem.inputs), **problem.call.params}

    # What a subclass may override.

    def _ordinary_floats(self) -> Iterator[Change]:
        """Other data of the same kind."""
        return iter(())

    def _remade(self, changed: Values) -> Problem | None:
        """The problem with these inputs and settings, whether or not the reference takes it."""
        call, inputs = self.problem.call, dict(placed_arrays(self.problem.inputs))
        for name in changed.keys() & inputs.keys():
            tensor, values = call.inputs[name], changed[name]
            inputs[name] = as_stored(tensor, to_host(values)) if overlaps(tensor) else values
        inputs |= {name: inputs[same] for name, same in call.shared_inputs.items()}
        if settings := {name: changed[name] for name in changed.keys() & call.params.keys()}:
            call = replace(call, params=call.params | settings)
        return replace(self.problem.with_inputs(Resident(inputs)), call=call)

    def _is_owed(self, kind: str) -> bool:
        """Whether a failure on this kind of change is the kernel's fault."""
        return True

    def _defaults(self) -> Iterable[object]:
        """The settings that the kernel has of its own, and that the call does not give."""
        return ()

    def _may_have_gates(self) -> bool:
        """Whether an input from `rand` may be a gate, of which a kernel takes the logarithm."""
        return len(self._structures) > 1 and any(map(self._is_from_rand, self._structures))

    # The changes.

    def free_floats(self) -> list[str]:
        return [name for name, each in self._structures.items() if each.constant is None]

    def segments(self) -> list[Array]:
        return list(self._integers.segments.values())

    @cached_property
    def _structures(self) -> dict[str, Structure]:
        return {name: Structure(self._values[name]) for name in self._floats}

    @cached_property
    def _data(self) -> list[str]:
        """The floats whose size and sign are no part of what makes the call valid.

        One sign beside inputs that have both is on purpose, as that of a gate or a variance is.
        """
        given = self._given
        if self._has_signs:
            return [name for name, each in given.items() if each.is_signed and each.is_scalable]
        return list(filter(self._is_from_rand, given))

    @property
    def _sizes(self) -> list[str]:
        """Floats of one sign that may be as small as they like: scales, steps and variances."""
        return [n for n, each in self._given.items() if n not in self._data and each.is_a_size]

    @property
    def _given(self) -> dict[str, Structure]:
        """Without the incoming gradients, which opcase itself may have drawn."""
        incoming = self.problem.call.op.incoming_gradients
        return {name: each for name, each in self._structures.items() if name not in incoming}

    @property
    def _has_signs(self) -> bool:
        return any(each.is_signed for each in self._given.values())

    def _is_from_rand(self, name: str) -> bool:
        return self._structures[name].is_as_rand_gives and self._structures[name].is_noise

    @property
    def _noise(self) -> list[str]:
        return [name for name in self._data if self._structures[name].is_noise]

    def _signs(self, budget: Budget) -> Iterator[Change]:
        if budget.is_thorough or not self._has_signs:
            for name in filter(self._is_from_rand, self._given):
                yield Change("signs", f"both signs in {name}", partial(with_signs, name))

    @cached_property
    def _integers(self) -> Integers:
        # A cycle would keep the tensors long after the check.
        attempt = partial(Generator._attempt, weakref.proxy(self))
        return Integers(self.problem, self._values, self._integer_names, attempt)

    # The calls.

    def other_data(self) -> Problem | None:
        changes = [change for change in self._ordinary_floats() if change.kind == "fresh-data"]
        return self._made(changes) if changes else None

    def variants(self, budget: Budget) -> Iterator[Variant]:
        def among(changes: Iterator[Change] | Sequence[Change]) -> list[Change]:
            return [change for change in changes if budget.takes(change.kind)]

        ordinary = among([*self._ordinary_floats(), *self._signs(budget)])
        if self._integer_names and budget.takes("indices"):
            ordinary += indices.other_indices(self._integers)
            ordinary += masks.for_plain_masks(self._integers)
        is_gradient = bool(self.problem.call.op.gradients_of or self.problem.call.op.forward)
        # At 0, a gradient may be that of either side of a kink.
        rows = among(self._hard_rows(budget, with_zeros=not is_gradient)) if budget.is_wide else []
        calls = [ordinary, rows] if budget.is_small else [ordinary + rows]
        yield from (self._variant(changes) for changes in calls if changes)
        if not budget.is_wide:
            return
        if budget.doubts_precision:
            noise = [name for name, each in self._given.items() if each.is_noise]
            found = among(extremes.low_bits(self.problem.oracle, noise))
            yield from (self._variant([change]) for change in found)
        if budget.is_small:
            scales = extremes.other_scales(
                self._values, self._data, self._sizes, budget.is_thorough, is_gradient
            )
            yield from (self._variant([change]) for change in among(scales))
        if self._integer_names:
            yield from (self._variant([change]) for change in self._hard_integers(budget))

    def _hard_rows(self, budget: Budget, with_zeros: bool) -> Iterator[Change]:
        judged = self.problem.spot_checked_rows
        yield from extremes.hard_rows(self._values, self._noise, judged, with_zeros)
        if not budget.is_small:
            yield from extremes.small_entry(self._values, self._noise, judged)

    def _hard_integers(self, budget: Budget) -> Iterator[Change]:
        if budget.takes("lengths"):
            yield from self._lengths(budget)
            yield from masks.hard_masks(self._integers, budget.is_thorough)
        if budget.takes("minus-one"):
            yield from markers.with_markers(self._integers, self._defaults(), budget.is_thorough)
        if budget.takes("indices"):
            yield from indices.hard_indices(self._integers, with_ends=budget.is_small)

    def _lengths(self, budget: Budget) -> list[Change]:
        found = lengths.other_lengths(self._integers)
        if budget.is_thorough:
            return list(by_turns(found))
        count = _LENGTH_CALLS if budget.is_small else 1
        return list(by_turns(changes[:count] for changes in found))[:_MOST_LENGTH_CALLS]

    def _variant(self, changes: Sequence[Change]) -> Variant:
        make = cache(partial(self._made, changes))
        return Variant(
            changes[0].kind,
            "; ".join(change.words for change in changes[:4]) + "; ..." * (len(changes) > 4),
            make,
            simpler=lambda: map(self._variant, _parts(changes)),
            is_owed=partial(self._is_blamed, {change.kind for change in changes}, make),
            may_leave_unread=any(change.may_leave_unread for change in changes),
        )

    def _is_blamed(
        self, kinds: set[str], make: Callable[[], Problem | None], finding: Finding
    ) -> bool:
        other = make()
        assert other
        if not _is_fair(other):  # so far, only its excerpt may have been tried
            return False
        leaves_range = "signs" in kinds or (other.is_extreme and not self._has_signs)
        if finding.stray_nan and leaves_range and self._may_have_gates():
            return False
        if finding.kind == MODIFIED and finding.tensor in other.oracle.written_inputs():
            return False
        # A shorter row can leave its padding nothing to attend to, which has no agreed result.
        # Any gradient may follow from that.
        others = () if self.problem.call.op.gradients_of else finding.others
        if "lengths" in kinds and all(each.kind == IN_PADDING for each in (finding, *others)):
            return False
        # Zeros that the reference only overwrites may be what a kernel adds into.
        if "placeholders" in kinds and have_same_results(other, self.problem):
            return False
        return all(map(self._is_owed, kinds))

    def _made(self, changes: Sequence[Change]) -> Problem | None:
        changed: Values = {}
        with IfValid():  # an op's own `data` may raise
            for change in changes:
                changed = {**changed, **change.apply({**self._values, **changed})}
            if other := self._remade(changed):
                other = other.as_variant_of(
                    self.problem,
                    is_extreme=any(change.is_extreme for change in changes),
                    is_spot_checked=all(change.kind in _SPOT_CHECKED for change in changes),
                )
                return other if _is_fair(other.spot_checked_part) else None
        return None

    def _attempt(self, changed: Values) -> Problem | None:
        """None if the reference raises."""
        with IfValid():
            if other := self._remade(changed):
                other = other.as_variant_of(self.problem)
                return other if other.is_valid else None
        return None


def _is_fair(variant: Problem) -> bool:
    """Whether the reference takes it, and gives what is well inside its type, or not larger."""
    own = variant.sibling
    assert own
    if not variant.may_stand_in_for(own):
        return False
    for name in variant.compared if variant.is_extreme else ():
        dtype, before = variant.outputs[name].dtype, peak_of(own.oracle, name)
        limit = integer_limits(dtype)[1] if dtype in INTEGERS else float_limits(dtype)[2] / _ROOM
        most = max(before, min(limit, _MOST_GROWTH * before or limit))
        if not peak_of(variant.oracle, name) <= most:
            return False
    return True


def with_signs(name: str, values: Values) -> Values:
    return {name: floats.times(values[name], name, 1, 1, is_signed=True)}


def _parts(changes: Sequence[Change]) -> list[Sequence[Change]]:
    """Simpler calls to try after a failure: by kind, else in halves, else a milder change."""
    kinds = dict.fromkeys(change.kind for change in changes)
    if len(kinds) > 1:
        return [[change for change in changes if change.kind == kind] for kind in kinds]
    if len(changes) > 1:
        return [changes[: len(changes) // 2], changes[len(changes) // 2 :]]
    return [[changes[0].milder]] if changes[0].milder else []
