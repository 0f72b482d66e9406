"""Deciding whether a derived test is worth running, before anything large is made."""

import math
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

from opcase.arrays.dtypes import INTEGERS, Array, float_limits, widened
from opcase.arrays.spec import is_sparse
from opcase.case.recipe import Recipe
from opcase.errors import Skip
from opcase.faults import IfValid
from opcase.generate.choices import axes_of
from opcase.generate.space import Space, Variation
from opcase.judge.problem import Problem
from opcase.options import HOST, byte_size

# A verdict may take thirty runs of the reference, so a slower one would take minutes.
_MOST_REFERENCE_SECONDS = 3.0
_MOST_ELEMENTS = 1 << 24
# The judge keeps several of the reference's results at once.
_REFERENCE_COPIES = 4
# Each rung of the ladder to a large call has this many times the volume of the one before.
_RUNG = 4
# The rungs that are tried, counted down to the call itself.
_RUNGS = (4, 3, 2)
# Below this many elements along the large axes, the cost is not worth estimating.
_LEAST_LARGE = 1000
# A kernel's time is foreseen from calls that are this many times smaller, and this squared.
_STEP = 16
_MOST_KERNEL_SECONDS = 60.0
_LEAST_FOR_A_SLOW_KERNEL = 20_000
# Up to this much may be the same for any size, which only the larger of those calls can show.
_MOST_OVERHEAD_SECONDS = 1.0
# No more than a cubic's growth is read into two costs.
_MOST_GROWTH = 64
# A shorter time is mostly noise.
_LEAST_SECONDS = 0.005


class Unsuitable(Skip):
    """A derived test is left out, for this reason."""


def vetted(space: Space, variation: Variation, seed: int = 0) -> Recipe:
    """The variation with its values. Raises Unsuitable."""
    recipe = variation.recipe.with_seed(seed)
    _check_size(space, recipe)
    try:
        with IfValid() as attempt:
            _check_cost(space, variation)
            if variation.design:
                recipe = variation.design(recipe)
            problem = _problem(space, recipe)
            problem.expected()
    except MemoryError:
        raise Unsuitable("its reference would need more memory than there is") from None
    if (error := attempt.error) and error.kind is Unsuitable:
        raise Unsuitable(error.words)
    if error:
        raise Unsuitable(f"the op does not take it ({error.kind.__name__}: {error.words})")
    _check_outputs(problem, variation)
    return recipe


def _problem(space: Space, recipe: Recipe) -> Problem:
    plan, options = recipe.valid_plan, space.options
    return Problem(plan, recipe.inputs(plan, options), device=options.device)


def _check_size(space: Space, recipe: Recipe) -> None:
    plan, options = recipe.valid_plan, space.options
    if plan.memory > options.limits.usable_memory:
        raise Unsuitable(f"it needs {byte_size(plan.memory)}, which is over --max-memory")
    if plan.elements > _MOST_ELEMENTS:
        raise Unsuitable(f"it has {plan.elements} elements, and the other axes cannot shrink")
    if options.device != HOST and any(map(is_sparse, plan.buffers.values())):
        raise Unsuitable("only the host's memory can be mapped sparsely")


def _check_cost(space: Space, variation: Variation) -> None:
    """Climbs to the call through smaller ones, and foresees each step from the last two."""
    if _volume(variation) < _LEAST_LARGE:
        return
    costs: list[Array] = []
    for rung in _RUNGS:
        smaller = _smaller(space, variation, _RUNG**rung)
        if smaller is None:
            continue
        costs.append(_cost(smaller))
        growth = np.full(2, _RUNG)
        if len(costs) > 1:
            growth = np.clip(costs[-1] / costs[-2], _RUNG, _MOST_GROWTH)
        # From the last rung to the call itself, and from any other to the next.
        seconds, memory = costs[-1] * growth ** (rung if rung == _RUNGS[-1] else 1)
        if seconds > _MOST_REFERENCE_SECONDS and costs[-1][0] > _LEAST_SECONDS:
            raise Unsuitable("its reference would take too long")
        if memory * _REFERENCE_COPIES > space.options.limits.usable_memory:
            raise Unsuitable("its reference would need more than --max-memory")


def check_kernel_cost(
    space: Space, variation: Variation, seconds_for: Callable[[Problem], float]
) -> None:
    """Raises Unsuitable if a call would take minutes, as a large one may under an interpreter."""
    if _volume(variation) < _LEAST_FOR_A_SLOW_KERNEL:
        return
    for share in (_STEP**2, _STEP):
        smaller = _smaller(space, variation, share)
        if smaller is None:
            return
        seconds = seconds_for(smaller)
        if seconds * share > _MOST_KERNEL_SECONDS:  # the first call of a shape may compile
            seconds = seconds_for(smaller)
        if seconds * share <= _MOST_KERNEL_SECONDS:
            return
        if seconds > _MOST_OVERHEAD_SECONDS:
            break
    raise Unsuitable(f"the kernel would take over {_MOST_KERNEL_SECONDS:g} s")


def _volume(variation: Variation) -> int:
    return math.prod(axis.of(variation.recipe.valid_plan.scope) for axis in variation.large)


def _smaller(space: Space, variation: Variation, share: int) -> Problem | None:
    """The same call, with 1/share of the volume along its large axes.

    An axis that had to grow with them, as an image does with its filter, shrinks with them too.
    """
    plan, shrink = variation.recipe.valid_plan, share ** (1 / len(variation.large))
    largest = max(axis.of(plan.scope) for axis in variation.large)
    followers = [axis for axis in axes_of(plan) if axis.of(plan.scope) == largest]
    sizes = {
        axis: max(int(axis.of(plan.scope) / shrink), 1) for axis in (*variation.large, *followers)
    }
    recipe = space.at_least(variation.recipe, sizes)
    return None if recipe is None else _problem(space, recipe)


def _cost(problem: Problem) -> Array:
    """The reference's seconds, and the most bytes that it holds."""
    started = time.thread_time()
    problem.expected()
    seconds = time.thread_time() - started
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        problem.with_inputs(problem.inputs).expected()
        return np.array([seconds + 1e-6, tracemalloc.get_traced_memory()[1] + 1])
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _check_outputs(problem: Problem, variation: Variation) -> None:
    for name, values in problem.expected().items():
        dtype = problem.call.outputs[name].dtype
        if dtype in INTEGERS:
            continue
        if np.isnan(values).any() and not variation.may_give_nan:
            raise Unsuitable(f"the reference gives NaN in {name}")
        if variation.must_fit and not _fits(problem, name, dtype):
            raise Unsuitable(f"{name} overflows")


def _fits(problem: Problem, name: str, dtype: str) -> bool:
    """In its type, and on the way there in float32."""
    single = problem.oracle.single
    if single and not np.isfinite(widened(single[name])).all():
        return False
    return bool((np.abs(problem.oracle.expected[name]) <= float_limits(dtype)[2]).all())
