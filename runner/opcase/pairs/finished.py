"""Judging outputs that a kernel has already given, with no call of it."""

import math
from dataclasses import replace
from typing import Any

from opcase.arrays import neutral
from opcase.arrays.adapters import adapter_of, framework_of
from opcase.arrays.dtypes import DTYPES, INTEGERS, NAMES
from opcase.arrays.neutral import Placed
from opcase.arrays.resident import Resident
from opcase.errors import UsageError
from opcase.findings import Blame, Failure, Finding, failure
from opcase.judge.checker import Checker, Scores
from opcase.judge.variations import Variations
from opcase.ops.declare import make_kernel
from opcase.pairs.arguments import Arguments
from opcase.pairs.comparison import Request, blaming_the_reference, doubts_about, example_problem
from opcase.pairs.pair import Pair
from opcase.pairs.results import by_structure
from opcase.pairs.sides import RESULT
from opcase.pairs.structure import in_words, results_in
from opcase.trial.confirm import check_drift
from opcase.trial.rules import Rules


class Finished:
    """Misuse, and a fault in the reference, raise UsageError."""

    def __init__(self, reference: Any, arguments: Arguments, declared: dict[str, Any]) -> None:
        self.pair = Pair(_no_kernel, reference, arguments, results_only=True)
        self._declared = declared
        self.warnings: dict[str, None] = {}
        self._scores: Scores = {}

    @property
    def margin(self) -> float:
        return float(max((each.get("margin", 0) for each in self._scores.values()), default=0))

    def finding(self, got: Any) -> Finding | None:
        try:
            with blaming_the_reference("in float64"):
                self._judge(self._outputs(got))
        except Failure as error:
            if error.finding.blame is not Blame.KERNEL:
                raise UsageError(error.finding.describe()) from None
            return error.finding
        return None

    def _judge(self, outputs: dict[str, Placed]) -> None:
        problem = example_problem(self.pair, Request(False, False, False, {}))
        declared = make_kernel(problem.call.op, "got", self.pair.candidate, self._declared)
        rules = Rules(reports_levels=False, device=problem.device)
        checker = Checker(problem, rules, declared, self.warnings.setdefault)
        exact = problem.oracle.exact
        placed = Resident({name: neutral.like(x, exact[name]) for name, x in outputs.items()})
        checker.judge(placed, scores=self._scores)
        checker.warn_of_loose_bounds()
        check_drift(checker, placed, None, Variations(problem))
        self.warnings |= dict.fromkeys(doubts_about(self.pair, problem))

    def _outputs(self, got: Any) -> dict[str, Placed]:
        """A reference that returns nothing is compared by the inputs that it changes, in order."""
        pair, returned = self.pair, results_in(got)
        places = [each.place[1:] for each in pair.outputs.values() if each.place[0] == RESULT]
        changed = [(at,) for at in range(len(pair.outputs))] if len(pair.outputs) > 1 else [()]
        paired = by_structure(returned, places or changed, "the kernel")
        pair.extra_results |= {f"result{in_words(place)}": None for place in paired.extra}
        given = zip(list(pair.outputs), paired.values, strict=True)
        return {name: self._values(name, value) for name, value in given}

    def _values(self, name: str, value: Any) -> Placed:
        """The output takes their dtype, which says how much rounding they may have."""
        output = self.pair.outputs[name]
        wanted = output.spec
        value = self.pair.as_tensor(output._replace(is_number=not wanted.shape), value)
        if not framework_of(value):
            raise failure("dtype", f"{name} is {type(value).__name__}, not a tensor", tensor=name)
        adapter = adapter_of(value)
        try:
            dtype, values = adapter.dtype_of(value), adapter.kept(value)
        except TypeError as error:
            raise UsageError(f"{name} cannot be judged: it is {error}") from None
        if tuple(values.shape) != wanted.shape:
            shapes = f"{list(values.shape)}, but must have {list(wanted.shape)}"
            raise failure("shape", f"{name} has shape {shapes}", tensor=name)
        if dtype not in NAMES or _kind(dtype) != _kind(wanted.dtype):
            detail = f"{name} has dtype {dtype}, and the reference's has {wanted.dtype}"
            raise failure("dtype", detail, tensor=name, kind=dtype)
        if dtype in INTEGERS:  # a narrower type must not make the expected values wrap
            dtype = max(wanted.dtype, dtype, key=lambda each: DTYPES[each].bits)
        elif _was_cast_up(values, dtype, wanted.dtype):
            dtype = wanted.dtype
        elif DTYPES[dtype].bits < DTYPES[wanted.dtype].bits and not self._has_inputs_like(dtype):
            detail = (
                f"{name} has dtype {dtype}, and the inputs and the reference's result are wider"
            )
            detail += "\n  if that is meant, cast the result in the reference too"
            raise failure("dtype", detail, tensor=name, kind=dtype)
        self.pair.outputs[name] = output._replace(spec=replace(wanted, dtype=dtype, strides=None))
        return neutral.narrowed(values, dtype)

    def _has_inputs_like(self, dtype: str) -> bool:
        """Whether some float input is as narrow, or was before the test cast it up."""
        example = self.pair.example
        floats = {n: each.dtype for n, each in example.specs.items() if each.dtype not in INTEGERS}
        return not floats or any(
            DTYPES[own].bits <= DTYPES[dtype].bits or _was_cast_up(example.values[name], own, dtype)
            for name, own in floats.items()
        )


def _no_kernel() -> None:
    """Stands where a pair has its candidate."""


def _kind(dtype: str) -> str:
    if dtype in INTEGERS:
        return "integer"
    return "real" if DTYPES[dtype].part is DTYPES[dtype] else "complex"


def _was_cast_up(values: Placed, dtype: str, own: str) -> bool:
    """Whether they all are of a narrower type, `own`, as after a test's `.float()`."""
    if DTYPES[dtype].bits <= DTYPES[own].bits or not math.prod(values.shape):
        return False
    return neutral.same_bits(neutral.narrowed(neutral.narrowed(values, own), dtype), values)
