"""What a shrunk failure needs, as far as one change at a time shows."""

from collections.abc import Iterator

from opcase.case.recipe import Recipe
from opcase.commands.search import steps
from opcase.commands.search.shrinker import Shrinker


def lessons_of(shrinker: Shrinker) -> Iterator[str]:
    best = shrinker.best
    others = steps.redrawn(best, best.fixed)
    if best.valid_plan.fault or all(shrinker.fails(other) is not False for other in others):
        yield from _needs(shrinker)
    else:
        yield "some data of these sizes passes"
        yield from (f"with this data, {need}" for need in _needs(shrinker))


def _needs(shrinker: Shrinker) -> Iterator[str]:
    best = shrinker.best
    op, plan = best.op, best.valid_plan

    def passes(recipe: Recipe) -> bool:
        outcomes = {shrinker.fails(filled) for filled in shrinker.fillings(recipe)}
        return False in outcomes and True not in outcomes

    for size in steps.sizes(best):
        now = size.of(best.draft.values)
        other = now - 1 if now else 1
        if now != 1 and size.name in op.symbols and passes(steps.resized(best, size, other)):
            yield f"passes at {size}={other}, fails at {size}={now}"
    for variable, choices in op.dtypes.items():
        users = [name for name in plan.inputs if op.inputs[name].dtype == variable]
        others = [best.with_values({variable: c}) for c in choices if c != plan.scope[variable]]
        if users and others and all(map(passes, others)):
            yield f"only with {plan.scope[variable]} ({', '.join(users)})"
    needs = (need for need, simpler in steps.simpler_choices(best) if need and passes(simpler))
    yield from (f"only with {need}" for need in dict.fromkeys(needs))
