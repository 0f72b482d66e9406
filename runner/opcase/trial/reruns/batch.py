"""For a kernel that declares it: a row's bits depend neither on other rows nor on their number."""

from collections.abc import Iterator
from dataclasses import replace

from opcase.arrays import neutral
from opcase.arrays.resident import Resident, placed_arrays
from opcase.arrays.slicing import Cut, Rows
from opcase.findings import Stage, failure
from opcase.judge.problem import Problem
from opcase.trial.reruns.rerun import CannotRun, FirstCall, Rerun, Reruns

_BATCH = "batch"
# Past the sizes at which libraries choose another kernel, if the call is then no larger than that.
_MANY_ROWS, _MOST_ELEMENTS = 259, 1 << 24


def _batch(first: FirstCall) -> Iterator[Rerun]:
    problem = first.problem
    if not first.kernel.batch_invariant or problem.call.op.random or not problem.compared:
        return
    first.needs_spare_memory()
    if (cut := problem.batch_axes()) is None:
        raise CannotRun("no batch was found: two rows or more that the reference keeps apart")
    rows = cut.units(dict(placed_arrays(problem.inputs)))
    # Alone, among a few, in another place among all, and in a batch past the usual tiles.
    times, more = divmod(_larger(problem, rows), rows)
    parts = (range(1), range(rows - 1, rows), range(1, min(rows, 4)), range(rows // 2, rows))
    choices = [[part] for part in dict.fromkeys(parts)]
    for chosen in (*choices, [range(1, rows), range(1)], [*[range(rows)] * times, range(more)]):
        _check(first, cut, rows, chosen)
    yield from ()


def _larger(problem: Problem, rows: int) -> int:
    most = max(_MOST_ELEMENTS * rows // problem.call.elements, rows + 1)
    return min(max(2 * rows + 1, _MANY_ROWS), most)


def _check(first: FirstCall, cut: Cut, rows: int, chosen: list[range]) -> None:
    problem, caller = first.problem, first.caller
    inputs = Rows(cut.axes, rows, chosen).of(placed_arrays(problem.inputs))
    axes = {n: at for n, at in cut.joins.items() if isinstance(at, int) and n in problem.compared}
    wanted = Rows(axes, rows, chosen).of(placed_arrays(first.outputs))
    shapes = {name: tuple(x.shape) for name, x in (inputs | wanted).items()}
    call = problem.call.reshaped(shapes)
    if call.fault or first.kernel.rules_out(call.spec, call.scope):
        return
    count = sum(map(len, chosen))
    words = f"row {chosen[0].start} alone" if count == 1 else f"a batch of {count} of its rows"
    with caller.at(Stage(_BATCH, f"on the rerun with {words}")):
        other = replace(problem.with_inputs(Resident(inputs)), call=call)
        outputs = caller.offer(caller.frame(call), other)
        for name in axes if outputs is not None else ():
            if not neutral.same_bits(placed_arrays(outputs or {})[name], wanted[name]):
                detail = (
                    f"the bits of {name} are not those of the same rows in the batch of {rows}, "
                    "and the kernel declares itself batch_invariant"
                )
                raise failure("nondeterministic", detail, tensor=name)


RERUNS: Reruns = {_BATCH: _batch}
