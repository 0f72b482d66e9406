"""What is learnt from the reference's own errors, in float32 and in the call's own dtypes."""

from typing import Any, NamedTuple

from opcase.arrays import neutral
from opcase.arrays.disturbance import Disturbance, Step
from opcase.arrays.grid import Grid, narrow_type_among
from opcase.arrays.neutral import Placed, namespace
from opcase.judge.measure.noise import FLOAT32
from opcase.judge.measure.oracle import Arrays, Oracle, remembered
from opcase.judge.measure.rounded import run_rounded
from opcase.judge.measure.sizes import sizes_of

# An error above this share of the largest value is no rounding, in float32 and in 16 bits.
_LARGEST_WIDE_ROUNDING = 2.0**-10
_LARGEST_NARROW_ROUNDING = 2.0**-3
# One run may be lucky, and a float32 kernel has little to gain from a few roundings more.
_SLACK_IN_FLOAT32 = 3


class OwnErrors(NamedTuple):
    """The errors of one output in one run."""

    # Each element's standard error, as far as the errors are rounding.
    deviations: Placed
    # The larger ones, such as a jump. Several times such an error would let zeros pass.
    jumps: Placed


@remembered
def own_errors(oracle: Oracle, name: str, narrow: Grid | None) -> OwnErrors | None:
    """In float32, or else in the call's dtypes, among which is the given narrow type.

    Witnesses: untraced_cancellation, the_references_own_accumulator, a_sum_that_absorbs_a_term.
    """
    outputs = _in_narrow_type(oracle, narrow) if narrow else oracle.in_float32
    errors = oracle.distances({name: outputs[name]}).get(name) if name in outputs else None
    if errors is None or not neutral.largest(errors):
        return None
    xp, sizes = namespace(errors), sizes_of(oracle, name)
    is_narrow = narrow is not None and narrow.roundoff > FLOAT32
    # Where all the values cancel, the inputs say how large the terms were.
    data = max(sizes.peak, _LARGEST_WIDE_ROUNDING * min(oracle.largest_input, 16))
    is_jump = errors > (_LARGEST_NARROW_ROUNDING if is_narrow else _LARGEST_WIDE_ROUNDING) * data
    shares = sizes.relative(xp.where(is_jump, 0.0, errors))
    deviations = sizes.deviations(shares * shares, 1) * (1 if is_narrow else _SLACK_IN_FLOAT32)
    return OwnErrors(deviations, xp.where(is_jump, errors, 0.0))


@remembered
def _in_narrow_type(oracle: Oracle, narrow: Grid) -> Arrays:
    """A reference that takes only wide arrays has its steps rounded for it."""
    return oracle.in_own_dtypes or run_rounded(oracle, narrow, with_steps=True)


class _Overflows(Disturbance):
    """Notices a step that makes an infinity of finite operands."""

    is_seen = False

    def change(self, result: Placed, step: Step) -> None:
        if not self.is_seen and _has_infinity(result):
            self.is_seen = not any(x is not result and _has_infinity(x) for x in step.operands)


def _has_infinity(value: Any) -> bool:
    if not hasattr(value, "shape"):
        return False
    wide = neutral.as_floats(neutral.plain(value))
    return bool(namespace(wide).any(namespace(wide).isinf(wide)))


@remembered
def overflows(oracle: Oracle, as_written: bool) -> bool:
    """Such a run says nothing about rounding. Witness: zeros_for_a_norm_that_overflows."""
    watch = _Overflows()
    if as_written:
        oracle.run_as_written(watch)
    else:
        oracle.run(oracle.copies(single=True), disturbance=watch)
    return watch.is_seen


class _NarrowSteps(Disturbance):
    """Spoils each step that gives 16 bits, to show which outputs come from one."""

    def __init__(self) -> None:
        self.dtypes: set[str] = set()

    def change(self, result: Placed, step: Step) -> None:
        if result.itemsize == 2:
            self.dtypes.add(neutral.dtype_name(result))
            result[...] = neutral.as_floats(result) * 0.75


@remembered
def narrow_steps(oracle: Oracle) -> dict[str, Grid]:
    """For each output that has one, the 16-bit type to which the reference rounds on the way.

    Witness: a_wide_result_of_narrow_steps.
    """
    steps = _NarrowSteps()
    spoilt = oracle.distances(oracle.run_as_written(steps))
    grid = narrow_type_among(steps.dtypes)
    if grid is None:
        return {}
    # Tracing takes fused ops apart, which changes the low bits of any output.
    return {
        name: grid
        for name, moves in spoilt.items()
        if neutral.largest(moves) > _LARGEST_WIDE_ROUNDING * sizes_of(oracle, name).peak
    }


class _WideSteps(Disturbance):
    """Notices a step that takes values from 16-bit inputs, and gives more bits."""

    is_seen = False

    def change(self, result: Placed, step: Step) -> None:
        self.is_seen |= step.origin.is_narrow and result.itemsize > 2


@remembered
def computes_wide(oracle: Oracle) -> bool:
    """Whether the reference as written casts up, which shows that its author minds the digits."""
    steps = _WideSteps()
    oracle.run_as_written(steps)
    return steps.is_seen
