"""All of a kernel's derived tests, by name."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from opcase import schema
from opcase.case.plan import Plan
from opcase.case.recipe import Recipe, recipe_of
from opcase.generate import combinations, hard_values, placements, sizes
from opcase.generate.draws import Draws
from opcase.generate.space import Space, Variation
from opcase.generate.vetting import Unsuitable, vetted
from opcase.ops.kernel import Kernel
from opcase.options import Options
from opcase.records import as_name

_FAMILIES = (sizes, combinations, hard_values, placements)
# A call of a case is no start if it is larger than this.
_MOST_AT_START = 1 << 20


class Catalogue:
    """`examples` are calls from cases, to start from if the op's default call is of no use."""

    def __init__(self, kernel: Kernel, options: Options, examples: Iterable[Plan] = ()) -> None:
        self.space = _space(kernel, options, examples)
        # Each family's variations, by name.
        self.families: list[dict[str, Variation]] = []
        for family in _FAMILIES:
            wanted = (
                v for v in family.variations(self.space) if v.feature not in kernel.unsupported
            )
            self.families.append({_test_name(variation.name): variation for variation in wanted})
        self.variations = {name: each for family in self.families for name, each in family.items()}

    def recipe(self, variation: Variation, seed: int = 0) -> Recipe:
        """Marked as derived, so that a saved copy is judged in the same way. Raises Unsuitable."""
        verdict = schema.node_class()(thorough=True)
        return replace(vetted(self.space, variation, seed), verdict=verdict)


def _test_name(words: str) -> str:
    words = re.sub(r"(?<!\w)-", "minus ", words.replace("2^31", "2e31"))
    return as_name("_".join(re.findall(r"\w+", words)))


def _space(kernel: Kernel, options: Options, examples: Iterable[Plan]) -> Space:
    """Raises Unsuitable if there is no call to start from."""
    plain = Draws(kernel.op, kernel, 0, options).start
    from_cases = (
        recipe_of(plan, {}, schema.node_class()(), keep_values=False)
        for plan in examples
        if not plan.fault and plan.elements <= _MOST_AT_START
    )
    for start in itertools.chain([plain], from_cases):
        space = Space(kernel, start, options)
        with suppress(Unsuitable):
            if space.admits(space.start):
                vetted(space, Variation("", "", space.start))
                return space
    raise Unsuitable(
        f"neither the default call of {kernel.op.name} nor that of a case suits the kernel, and "
        "gives numbers; give the op `defaults` and `data`"
    )
