"""Running the reference with its steps really rounded, to see which way that leans."""

from opcase.arrays.disturbance import Disturbance, Step
from opcase.arrays.grid import Grid
from opcase.arrays.neutral import Placed
from opcase.judge.measure.noise import held_constant, is_rounded_step
from opcase.judge.measure.oracle import Arrays, Oracle


class _Rounded(Disturbance):
    """Nothing overflows, since a kernel that overflows on the way is wrong."""

    def __init__(self, grid: Grid, form: str, with_steps: bool) -> None:
        self._grid, self._form, self._with_steps = grid, form, with_steps

    def operand(self, values: Placed, at: int, step: Step) -> Placed:
        return (
            self._grid.nearest(values)
            if self._with_steps and is_rounded_step(step.origin)
            else values
        )

    def constant(self, value: float, step: Step) -> float:
        return held_constant(value, self._form, self._grid) if step.origin.is_narrow else value

    def change(self, result: Placed, step: Step) -> None:
        if self._with_steps and is_rounded_step(step.origin):
            result[...] = self._grid.nearest(result)


def run_rounded(oracle: Oracle, grid: Grid, form: str = "wide", with_steps: bool = False) -> Arrays:
    """`form` is how constants are held. Rounding the parameters reaches untraced steps too."""
    params = {
        name: held_constant(value, form, grid) if isinstance(value, float) else value
        for name, value in oracle.params.items()
    }
    return oracle.run(
        oracle.copies(),
        params,
        disturbance=_Rounded(grid, form, with_steps),
        narrow_inputs=oracle.rounded_inputs,
    ) or oracle.run(oracle.copies(), params)
