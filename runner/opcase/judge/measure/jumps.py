"""How far an element moves when rounding tips a value over a threshold.

Two runs get the same noise with opposite signs. In the sum of their errors all that is smooth
cancels, and the jumps remain.
"""

import math
from collections.abc import Callable
from typing import Any

from opcase.arrays.neutral import finite_or_zero, namespace
from opcase.judge.measure.noise import Roundings, Tipping
from opcase.judge.measure.oracle import Arrays, Oracle, remembered

# Sixteen roundings of float32: what a kernel's own error can carry across a threshold.
_NEAR_STEP = 2.0**-20
# Only a value that is exactly on a threshold feels this.
TOUCH_STEP = 2.0**-44
# With errors this many times a kernel's, a few runs tip all that it may.
_AMPLIFICATION = 3


@remembered
def jumps(oracle: Oracle, run: Callable[..., Arrays], pairs: int, *arguments: Any) -> Arrays:
    """Each element's largest jump in the first `pairs` pairs of runs."""
    done = pairs // 4
    found = dict(jumps(oracle, run, done, *arguments)) if done else {}
    for pair in range(done, pairs):
        ahead, behind = (
            oracle.differences(run(oracle, pair, sign, *arguments)) for sign in (1, -1)
        )
        for name in ahead.keys() & behind.keys():
            xp = namespace(ahead[name])
            jump = finite_or_zero(xp.abs(ahead[name] + behind[name]))
            # Witness: a_threshold_that_masks_with_infinity.
            jump = xp.where(xp.isinf(ahead[name]) | xp.isinf(behind[name]), math.inf, jump)
            found[name] = xp.maximum(found[name], jump) if name in found else jump
    return found


def on_near_inputs(oracle: Oracle, pair: int, sign: int) -> Arrays:
    """Witness: a_threshold_in_float32."""
    return oracle.run(oracle.jittered(sign * _NEAR_STEP, pair))


def on_touched_inputs(oracle: Oracle, pair: int, sign: int) -> Arrays:
    """This shows the exact ties, at which the op's own rule decides."""
    return oracle.run(oracle.jittered(sign * TOUCH_STEP, pair))


def with_tipping_steps(oracle: Oracle, pair: int, sign: int, roundings: Roundings) -> Arrays:
    """Witness: a_relu_after_a_split_product."""
    noise = Tipping(roundings, pair, sign * _AMPLIFICATION)
    return oracle.run(oracle.copies(), disturbance=noise, narrow_inputs=roundings.narrow_inputs)
