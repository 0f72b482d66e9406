"""Judging a pair, forward and backward, and raising what was found."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opcase.call import float_state
from opcase.engine import trial
from opcase.engine.problem import Problem
from opcase.engine.rules import Rules, owed_refusal
from opcase.errors import NotSupported, Refusal, Skip, UsageError, suggestion, user_traceback
from opcase.faults import machine_fault
from opcase.findings import Blame, Finding, blame_for_error
from opcase.judge.weakness import is_edge, weaknesses
from opcase.ops.adapters import own_random_state
from opcase.ops.backward import backward_kernel, backward_op
from opcase.ops.call import Call
from opcase.ops.declare import make_kernel
from opcase.ops.dtypes import INTEGERS, narrowed, widened
from opcase.ops.frameworks import FRAMEWORKS
from opcase.ops.kernel import Kernel
from opcase.ops.keywords import KernelKeywords
from opcase.ops.op import Op
from opcase.ops.reference import Tensors
from opcase.ops.rng import Rng
from opcase.ops.spec import TensorSpec, as_stored
from opcase.options import HOST
from opcase.records import Result, as_name
from opcase.workflows.agreement.pair import Pair

# A read of a protected page would take the caller's process down.
_UNCHECKED = frozenset({"fence"})
# On a GPU, some of PyTorch's own ops crash on less.
_DEVICE_ALIGNMENT = 16
_KEYWORDS = ("grad", "random", "thorough", "save", *(each.name for each in fields(KernelKeywords)))


def assert_agrees(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    grad: bool | Sequence[str | int] = False,
    random: bool = False,
    thorough: bool = False,
    save: str | os.PathLike[str] | None = None,
    **declared: Any,
) -> None:
    """Raise AssertionError unless `candidate(*inputs)` is right, by `reference` run in float64.

    Both are functions or `torch.nn.Module`s, and the inputs are NumPy's, PyTorch's or JAX's. Two
    modules must have the same weights, which count as inputs. The inputs, the modules and the
    random state are left as they were. Misuse, or a fault in the reference, raises UsageError.

    Args:
        grad: check the gradients too, for a random incoming one, "dy". They are those of the
            inputs that require a gradient, or else of all floats; or of the inputs in this list.
        random: the outputs are random, and are judged by their distribution.
        thorough: add the reruns with threads, and with every configuration.
        save: a .prototxt file to which a failing call is written, with a plugin beside it.
        declared: `opcase.kernel`'s keywords, such as `clobbers=["dy"]` or `strides=False`. Inputs
            go by either callable's names for them, or by position.
    """
    __tracebackhide__ = True
    for name in declared.keys() - set(_KEYWORDS):
        raise UsageError(
            f"assert_agrees has no keyword {name}{suggestion(name, _KEYWORDS)}\n"
            "  to give the callables a keyword, use functools.partial or a lambda"
        )
    if save is not None and Path(save).suffix != ".prototxt":
        raise UsageError(f"save takes the name of a .prototxt file, not {os.fspath(save)}")
    with own_random_state(), float_state.default_modes():
        pair = Pair(candidate, reference, inputs)
        with pair.leaving_the_modules():
            pair.find_outputs()
            comparison = _Comparison(pair, grad, random, thorough, declared)
            failed = comparison.first_failure()
    for warning in comparison.warnings:
        warnings.warn(f"opcase: {warning}", stacklevel=2)
    if failed:
        raise AssertionError(comparison.report(failed, None if save is None else Path(save)))


class Failed(NamedTuple):
    """A call on which the candidate was wrong."""

    problem: Problem
    kernel: Kernel
    message: str


class _Comparison:
    """The trials of one pair."""

    def __init__(
        self,
        pair: Pair,
        grad: bool | Sequence[str | int],
        random: bool,
        thorough: bool,
        declared: dict[str, Any],
    ) -> None:
        self._pair, self._example, self._random = pair, pair.example, random
        self._declared, self._differentiable = declared, self._wanted_gradients(grad)
        device = self._example.device
        self._rules = Rules(device, _UNCHECKED, thorough=thorough, is_lone_call=True)
        self.warnings: dict[str, None] = {}

    def _wanted_gradients(self, grad: bool | Sequence[str | int]) -> list[str]:
        if not grad:
            return []
        if not FRAMEWORKS[self._example.framework].has_gradients:
            raise UsageError("grad needs the inputs in PyTorch or JAX, as NumPy has no gradients")
        names = self._example.differentiable() if grad is True else self._inputs("grad", grad)
        if not names:
            raise UsageError("grad needs an input that is a float")
        return names

    def _inputs(self, keyword: str, listed: Any, others: Sequence[str] = ()) -> list[str]:
        if isinstance(listed, str) or not isinstance(listed, Sequence):
            raise UsageError(f"{keyword} takes a list of inputs, not {listed!r}")
        names: list[str] = []
        for wanted in listed:
            found = self._example.named(wanted, self._pair.candidate_labels)
            if not found and wanted not in others:
                known = [*self._example.tensors, *others]
                raise UsageError(f"{keyword} has no input {wanted}{suggestion(str(wanted), known)}")
            names += found
        return list(dict.fromkeys(names))

    def first_failure(self) -> Failed | None:
        try:
            return self._forward() or (self._backward() if self._differentiable else None)
        except UsageError:
            raise
        except Exception as error:
            if blame_for_error(error) is not Blame.OP or machine_fault(error):
                raise
            where = "in float64" if not self._has_run else "with gradients, in float64"
            raise UsageError(
                f"the reference cannot run {where}: {user_traceback(error)}"
            ) from error

    def _forward(self) -> Failed | None:
        self._has_run, pair = False, self._pair
        while True:
            scratch = self._clobbered()
            compared = [name for name in pair.updated if name not in scratch]
            op = self._op(compared)
            problem = self._problem(op, self._example.specs, self._example.values)
            kernel = self._kernel(op, compared, [*scratch, *pair.changed])
            result = self._run(problem, kernel)
            if not self._takes_other_dtype(result.finding):
                break
        self._has_run = True
        if result.status == "passed" and not is_edge(problem.inputs, problem.expected()):
            dtypes = {name: tensor.dtype for name, tensor in problem.call.outputs.items()}
            returned = {name: x for name, x in problem.expected().items() if name in pair.outputs}
            for reason in weaknesses(problem.inputs, returned, dtypes) if returned else ():
                self.warnings[f"these inputs make a weak test: {reason}"] = None
        return Failed(problem, kernel, result.message) if result.finding else None

    def _takes_other_dtype(self, finding: Finding | None) -> bool:
        """Only a first call shows whether the candidate casts back where the reference does not."""
        if finding is None or finding.cause != "dtype" or finding.stage.words:
            return False
        output = self._pair.outputs.get(finding.tensor)
        if output is None or finding.kind not in output.other_dtypes:
            return False
        spec = replace(output.spec, dtype=finding.kind)
        self._pair.outputs[finding.tensor] = output._replace(spec=spec, other_dtypes=())
        return True

    def _backward(self) -> Failed | None:
        forward = self._op([], differentiable=self._differentiable)
        op = backward_op(forward, with_outputs=True)
        assert op.gradients_of
        specs, values = dict(self._example.specs), dict(self._example.values)
        incoming = op.gradients_of[1].incoming
        for output, name in incoming.items():
            spec = specs[name] = self._pair.outputs[output].spec
            # Away from zero, so that the gradient of a loss is never too small to show an error.
            sizes, signs = Rng(name).uniform(0.5, 1.5, spec.shape), Rng(name, "sign")
            drawn = np.copysign(sizes, signs.uniform(-1, 1, spec.shape))
            values[name] = narrowed(np.asarray(drawn), spec.dtype)
        clobbered = [*self._clobbered(), *self._pair.changed]
        listed = self._declared.get("clobbers", ())
        clobbered += [name for name in incoming.values() if name in listed or "dy" in listed]
        kernel = backward_kernel(self._kernel(forward, [], clobbered), op)
        assert kernel
        problem = self._problem(op, specs, values)
        with self._example.adapter.allowing_gradients():
            result = self._run(problem, kernel)
        if result.status == "skipped":
            return Failed(problem, kernel, result.message.replace("kernel", "candidate"))
        return Failed(problem, kernel, result.message) if result.finding else None

    def _clobbered(self) -> list[str]:
        incoming = ["dy", *(f"d{name}" for name in self._pair.outputs)]
        return self._inputs("clobbers", self._declared.get("clobbers", ()), incoming)

    def _op(self, compared: list[str], **keywords: Any) -> Op:
        name = as_name(_name_of(self._pair.reference)).strip("_")
        return self._pair.op(name, compared, random=self._random, **keywords)

    def _kernel(self, op: Op, compared: list[str], clobbered: list[str]) -> Kernel:
        example = self._example
        declared = {"framework": example.framework} | self._declared
        if declared["framework"] != example.framework:
            raise UsageError(f"the candidate gets the inputs as they are, in {example.framework}")
        if example.device != HOST:
            declared.setdefault("alignment", _DEVICE_ALIGNMENT)
        if self._pair.modules[1] is not None:  # giving it weights changes it for the call
            declared["unsupported"] = [*declared.get("unsupported", ()), "concurrency"]
        declared["clobbers"] = [name for name in clobbered if name not in compared]
        for keyword in ("extra_rtol", "extra_atol"):
            if isinstance(extra := declared.get(keyword), dict) and self._differentiable:
                gradients = {f"d{name}" for name in self._differentiable if not op.backward}
                declared[keyword] = {k: v for k, v in extra.items() if k not in gradients}
        kernel = make_kernel(op, "candidate", self._pair.kernel_function(compared), declared)
        return replace(kernel, may_return_views=True)

    def _problem(self, op: Op, specs: dict[str, TensorSpec], values: Tensors) -> Problem:
        outputs = {
            name: TensorSpec(tuple(int(dim.text) for dim in declared.dims), declared.dtype)
            for name, declared in op.outputs.items()
        }
        if not self._declared.get("strides", True):
            specs = {name: replace(spec, strides=None) for name, spec in specs.items()}
        problem = Problem(Call.of(op, outputs | specs), values, device=self._example.device)
        varied = [name for name in values if name not in self._example.weights]
        problem.draw_other_inputs = partial(_halved, problem.call, values, varied)
        problem.invalid = _as_misuse
        return problem

    def _run(self, problem: Problem, kernel: Kernel) -> Result:
        try:
            if refusal := owed_refusal(problem.call, kernel, self._rules):
                raise Skip(refusal.reason)
        except Skip as reason:
            raise NotSupported(f"the candidate rules this call out: {reason}") from None
        result = trial.run(problem, kernel, self._rules)
        if result.finding and result.finding.blame is not Blame.KERNEL:
            raise UsageError(result.message)
        self.warnings |= dict.fromkeys(result.warnings)
        return result

    def report(self, failed: Failed, save: Path | None) -> str:
        pair, op = self._pair, failed.problem.call.op
        candidate = _title_of(pair.candidate).replace("<lambda>", "the candidate")
        reference = _title_of(pair.reference).replace("<lambda>", "the reference")
        if candidate == reference:
            reference = "the reference"
        lines = [f"{candidate} does not agree with {reference} on {self._example.in_words()}"]
        lines.append(failed.message)
        if op.gradients_of:
            gradients = op.gradients_of[1]
            incoming = " and ".join(gradients.incoming.values())
            lines.append(f"in the backward pass, for a random {incoming}; dNAME is NAME's gradient")
        if save is None:
            lines.append('to shrink this call or sweep it, add save="cases/NAME.prototxt"')
        else:
            from opcase.workflows.agreement.saving import saved

            lines.append(saved(save, pair, failed.problem, failed.kernel, self._op_to_save(op)))
        return "\n".join(lines)

    def _op_to_save(self, failed: Op) -> Op:
        """The plugin is written once, so it has the gradients even if the forward pass failed."""
        if failed.gradients_of:
            return failed.gradients_of[0]
        outputs = self._pair.outputs
        has_floats = any(output.spec.dtype not in INTEGERS for output in outputs.values())
        if has_floats and failed.outputs.keys() == outputs.keys():
            return self._op([], differentiable=self._differentiable)
        return failed


def _name_of(function: Any) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _title_of(function: Any) -> str:
    """A method's own name, such as apply or forward, says little without its class."""
    if isinstance(function, partial):
        return _title_of(function.func)
    if not inspect.ismethod(function):
        return _name_of(function)
    return f"{_name_of(function.__self__)}.{_name_of(function)}"


def _as_misuse(refusal: Refusal) -> Exception:
    return UsageError(f"the reference refuses these inputs: {refusal}")


def _halved(call: Call, values: Tensors, varied: list[str]) -> Tensors:
    """Other values with the same signs, order and zeros. Whole numbers may be a mask, and stay."""
    other = dict(values)
    for name in varied:
        tensor, wide = call.inputs[name], widened(values[name])
        if tensor.dtype not in INTEGERS and not np.array_equal(
            wide, np.round(wide), equal_nan=True
        ):
            other[name] = as_stored(tensor, narrowed(np.asarray(wide / 2), tensor.dtype))
    return other
