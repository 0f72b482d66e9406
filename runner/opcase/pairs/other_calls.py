"""For `thorough`: checking the candidate on calls whose tensors have other shapes."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

from opcase.errors import NotSupported, UsageError
from opcase.faults import IfValid
from opcase.findings import Stage
from opcase.judge.bound import GROSS
from opcase.pairs.comparison import Comparison, Failed
from opcase.pairs.other_sizes import Group, OtherSizes, Resized
from opcase.pairs.pair import Pair

_UNCHECKED = frozenset({"reruns", "drift", "weak"})
_TINY = 3


def failure_at_other_sizes(comparison: Comparison) -> Failed | None:
    """For a candidate that is right on the example. It may raise at any other size."""
    for each in (each for each in comparison.pair.written.values() if each.result is None):
        comparison.not_run["sizes"] = f"nothing says how large {each.label} must then be"
        return None
    others, taken = OtherSizes(comparison.pair), set[Group]()
    for pair, words, sizes, is_parted in itertools.chain(_other_settings(comparison.pair), others):
        least = min(sizes.values(), default=math.inf)
        # An axis that it takes at no other length is only broadcast at a length of 1.
        if least == 1 and not taken.issuperset(sizes):
            continue
        with suppress(UsageError, NotSupported):
            other = Comparison(pair, comparison.request._replace(unchecked=_UNCHECKED))
            failed = other.first_failure()
            if failed is None:
                taken.update(sizes)
                continue
            # Whoever counts on two axes being equal shows it at once, by the result's shape.
            is_refused = failed.finding.cause in ("exception", "refused", *["shape"] * is_parted)
            # Among rows of two or three values, some cancel as extreme ones do.
            if not (is_refused or (least <= _TINY and 1 < other.margin <= GROSS)):
                advice = failed.kernel.how_to_decline("sizes")
                stage = Stage("sizes", f"on the variation with {words}", advice)
                return failed._replace(finding=failed.finding._replace(stage=stage))
    if others.left_out:
        comparison.not_run["sizes"] = f"too slow: {'; '.join(others.left_out)}, and larger"
    return None


def _other_settings(own: Pair) -> Iterator[Resized]:
    """Those that give the results other shapes. The `history` rerun has the others."""
    example = own.example
    for name, (_, now) in example.settings.items() if not example.views else ():
        for value in _other_counts(now) if isinstance(now, int) else ():
            tensors = {n: example.as_given(example.values[n]) for n in example.shown}
            for marked in example.marked:
                tensors[marked].requires_grad_()
            pair = None
            with IfValid():
                pair = own.with_values(example.around(tensors | {name: value})[0], is_variant=True)
            if pair and _shapes_of(pair) != _shapes_of(own):
                yield Resized(pair, f"{name}={value!r}", {}, is_parted=True)


def _other_counts(now: int) -> list[int]:
    """Never 0, which may mean "none" to only one of the callables."""
    if isinstance(now, bool):
        return [not now]
    return sorted({now - 1, now + 1, now // 2, 2 * now, 4 * now} - {0, now})


def _shapes_of(pair: Pair) -> list[object]:
    return [output.spec.shape for output in pair.outputs.values()]
