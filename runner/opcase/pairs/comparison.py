"""The trials of one pair: forward, and then backward."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from opcase.arrays.dtypes import INTEGERS
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.arrays.neutral import Placed
from opcase.arrays.resident import Resident
from opcase.arrays.spec import TensorSpec
from opcase.errors import InvalidCall, NotSupported, Skip, UsageError, suggestion, user_traceback
from opcase.faults import machine_fault
from opcase.findings import Blame, Finding, blame_for_error
from opcase.judge.problem import Problem
from opcase.judge.weakness import is_edge, weaknesses
from opcase.ops.backward import backward_kernel, backward_op
from opcase.ops.call import Call
from opcase.ops.declare import make_kernel
from opcase.ops.kernel import Kernel
from opcase.ops.op import Op
from opcase.options import HOST
from opcase.pairs.example import Example
from opcase.pairs.example_variations import ExampleVariations
from opcase.pairs.gradients import differentiable_inputs, incoming_gradient
from opcase.pairs.pair import MISPLACED, Pair
from opcase.pairs.sides import RESULT
from opcase.records import Result
from opcase.trial import trial
from opcase.trial.caller import Observer
from opcase.trial.rules import Rules, owed_refusal

# On a GPU, some of PyTorch's own ops crash on less.
_DEVICE_ALIGNMENT = 16


class Request(NamedTuple):
    """The keywords of `assert_agrees`, and what another caller may want otherwise."""

    grad: bool | Sequence[str | int]
    random: bool
    thorough: bool
    # Those of `opcase.kernel`.
    declared: Mapping[str, Any]
    # The checks that are not made. A read of a protected page would end the caller's process.
    unchecked: frozenset[str] = frozenset({"fence"})
    variations: type[ExampleVariations] = ExampleVariations
    observer: Observer | None = None


class Failed(NamedTuple):
    """A call on which the candidate was wrong."""

    problem: Problem
    kernel: Kernel
    finding: Finding
    comparison: "Comparison"


class Comparison:
    """Misuse, and a fault in the reference, raise UsageError."""

    def __init__(self, pair: Pair, request: Request) -> None:
        self.pair, self._example, self.request = pair, pair.example, request
        self.rules = Rules(
            request.unchecked,
            reports_levels=False,
            device=pair.example.device,
            thorough=request.thorough,
        )
        # The checks that could not be made, each with the reason.
        self.not_run: dict[str, str] = {}
        self.scores: dict[str, dict[str, Any]] = {}
        self.warnings: dict[str, None] = {}
        # The worst error so far, as a share of what is allowed.
        self.margin = 0.0
        if request.grad and not FRAMEWORKS[self._example.framework].has_gradients:
            raise UsageError("grad needs the inputs in PyTorch or JAX, as NumPy has no gradients")
        if request.grad and pair.written:
            raise UsageError(
                "grad does not go with outputs, as autograd cannot follow such a write"
            )
        listed = request.declared.get("clobbers", ())
        incoming = ["dy", *(f"d{name}" for name in pair.outputs)]
        self.clobbered = self._inputs("clobbers", listed, incoming)
        pair.let_clobber(self.clobbered)
        self._differentiable: list[str] | None = None
        if request.grad is not True:
            self._differentiable = self._inputs("grad", request.grad or ())
        for name in pair.uncompared:
            self._warn(f"the reference updates {name}, and the candidate has nothing like it")

    def _warn(self, warning: str) -> None:
        self.warnings[warning] = None

    def _inputs(self, keyword: str, listed: Any, others: Sequence[str] = ()) -> list[str]:
        if isinstance(listed, str) or not isinstance(listed, Sequence):
            raise UsageError(f"{keyword} takes a list of inputs, not {listed!r}")
        sides, names = (self.pair.reference_side, self.pair.candidate_side), []
        for wanted in listed:
            found = [n for side in sides for n, own in side.weights.items() if own == wanted]
            found = self._example.named(wanted, self.pair.candidate_labels) or found
            if not found and wanted not in others:
                known = [*self._example.specs, *others]
                raise UsageError(f"{keyword} has no input {wanted}{suggestion(str(wanted), known)}")
            names += found
        return list(dict.fromkeys(names))

    def differentiable(self) -> list[str]:
        if self._differentiable is None:
            self._differentiable = differentiable_inputs(self.pair, self._warn)
        return self._differentiable

    def first_failure(self) -> Failed | None:
        with blaming_the_reference("in float64"), self.pair.leaving_the_modules():
            if (failed := self._forward()) or not self.request.grad:
                return failed
        with blaming_the_reference("with gradients, in float64"), self.pair.leaving_the_modules():
            return self._backward()

    def _forward(self) -> Failed | None:
        while True:
            problem = example_problem(self.pair, self.request)
            kernel = self._kernel(problem.call.op)
            result = self._run(problem, kernel)
            is_misplaced = result.finding and result.finding.kind == MISPLACED
            if not (is_misplaced or self._takes_other_dtype(result.finding)):
                break
        # The call of the example itself, for whoever has more to ask of it.
        self.problem, self.kernel = problem, kernel
        if result.finding:
            return Failed(problem, kernel, result.finding, self)
        self.warnings |= dict.fromkeys(doubts_about(self.pair, problem))
        return None

    def _takes_other_dtype(self, finding: Finding | None) -> bool:
        """Only a first call shows whether the candidate casts back where the reference does not."""
        if finding is None or finding.cause != "dtype" or finding.stage.words:
            return False
        output = self.pair.outputs.get(finding.tensor)
        if output is None or finding.kind not in output.other_dtypes:
            return False
        spec = replace(output.spec, dtype=finding.kind)
        self.pair.outputs[finding.tensor] = output._replace(spec=spec, other_dtypes=())
        return True

    def _backward(self) -> Failed | None:
        if not self.differentiable():
            raise UsageError("grad needs an input that is a float")
        forward = self.pair.op(random=self.request.random, differentiable=self.differentiable())
        op = backward_op(forward, with_outputs=True)
        assert op.gradients_of
        names, specs, values = (
            op.gradients_of[1],
            dict(self._example.specs),
            {**self._example.values},
        )
        outputs = {name: output.spec for name, output in self.pair.outputs.items()}
        for new, like in (
            (names.incoming, outputs),
            (names.copies, outputs),
            (names.results, specs),
        ):
            specs |= {name: replace(like[old], strides=None) for old, name in new.items()}
        values |= {
            name: incoming_gradient(name, specs[name], self._example)
            for name in names.incoming.values()
        }
        listed = self.request.declared.get("clobbers", ())
        incoming = [name for name in names.incoming.values() if name in listed or "dy" in listed]
        kernel = backward_kernel(self._kernel(forward, incoming), op)
        assert kernel
        problem = _problem(self._example, self.request, op, specs, values)
        with self._example.adapter.allowing_gradients():
            result = self._run(problem, kernel)
        if result.status == "skipped":
            result.record(Finding("values", result.message.replace("kernel", "candidate")))
        return Failed(problem, kernel, result.finding, self) if result.finding else None

    def _kernel(self, op: Op, clobbered: Sequence[str] = ()) -> Kernel:
        example, pair = self._example, self.pair
        declared = {"framework": example.framework, **self.request.declared}
        if declared["framework"] != example.framework:
            raise UsageError(f"the candidate gets the inputs as they are, in {example.framework}")
        if example.device != HOST:
            declared.setdefault("alignment", _DEVICE_ALIGNMENT)
        if pair.candidate_side.is_changed_by_a_call:
            declared["unsupported"] = [*declared.get("unsupported", ()), "concurrency"]
        written = dict.fromkeys([*self.clobbered, *sorted(pair.changed), *clobbered])
        declared["clobbers"] = [name for name in written if name not in op.outputs]
        for keyword in ("extra_rtol", "extra_atol"):
            if isinstance(extra := declared.get(keyword), dict) and not op.stated.differentiable:
                gradients = {f"d{name}" for name in example.specs} if self.request.grad else ()
                declared[keyword] = {k: v for k, v in extra.items() if k not in gradients}
        kernel = make_kernel(op, "candidate", pair.candidate, declared)
        buffers = {name: each.spec for name, each in pair.written.items() if each.spec}
        may_refuse = self.request.variations.may_refuse
        return replace(
            kernel,
            may_return_views=True,
            is_undeclared=may_refuse,
            buffers=buffers,
            weights=list(pair.weights),
        )

    def _run(self, problem: Problem, kernel: Kernel) -> Result:
        try:
            if refusal := owed_refusal(problem.call, kernel, self.rules):
                raise Skip(refusal.reason)
        except Skip as reason:
            raise NotSupported(f"the candidate rules this call out: {reason}") from None
        if problem.is_variant and problem.has_nan:
            raise NotSupported("the reference gives NaN")
        written = self.pair.changed.union(self.clobbered)
        variations = self.request.variations(problem, self.pair, written)
        result = trial.run(problem, kernel, self.rules, variations, self.request.observer)
        if result.finding and result.finding.blame is not Blame.KERNEL:
            raise UsageError(result.message)
        self.warnings |= dict.fromkeys(result.warnings)
        self.not_run |= result.extras.get("not_run", {})
        self.scores |= result.scores
        self.margin = max(self.margin, result.margin or 0.0)
        return result

    @property
    def has_float_outputs(self) -> bool:
        return any(output.spec.dtype not in INTEGERS for output in self.pair.outputs.values())


@contextmanager
def blaming_the_reference(how: str) -> Iterator[None]:
    """What the reference raises in its body becomes a UsageError."""
    try:
        yield
    except InvalidCall as error:
        raise UsageError(f"the reference refuses these inputs: {error.refusal}") from None
    except Exception as error:
        is_references = blame_for_error(error) is Blame.OP and not machine_fault(error)
        if isinstance(error, UsageError) or not is_references:
            raise
        message = f"the reference cannot run {how}: {user_traceback(error)}"
        if isinstance(error, AssertionError | ValueError | TypeError) and "float64" in str(error):
            message += "\n  if it only checks its inputs' dtype, let that check take float64 too"
        raise UsageError(message) from error


def example_problem(pair: Pair, request: Request) -> Problem:
    example, outputs = pair.example, {name: each.spec for name, each in pair.outputs.items()}
    op = pair.op(random=request.random)
    return _problem(example, request, op, outputs | example.specs, example.values)


def _problem(
    example: Example,
    request: Request,
    op: Op,
    specs: Mapping[str, TensorSpec],
    values: Mapping[str, Placed],
) -> Problem:
    if not request.declared.get("strides", True):
        specs = {name: replace(spec, strides=None) for name, spec in specs.items()}
    call = Call.as_given(op, specs)
    return Problem(call, Resident(values), device=example.device, is_variant=example.is_variant)


def doubts_about(pair: Pair, problem: Problem) -> Iterator[str]:
    """Why a pass on the example may say less than it seems to."""
    for name in pair.extra_results:
        yield f"the kernel's {name} is not checked, as the reference has nothing like it"
    inputs, exact, outputs = problem.oracle.inputs, problem.placed_expected(), pair.outputs
    arguments = {name: x for name, x in inputs.items() if name not in pair.weights}
    results = {name: x for name, x in exact.items() if outputs[name].place[0] == RESULT}
    if results and not is_edge(inputs, results):
        dtypes = {name: output.spec.dtype for name, output in outputs.items()}
        for reason in weaknesses(arguments, results, dtypes):
            yield f"these inputs make a weak test: {reason}"
