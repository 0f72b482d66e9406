"""`assert_agrees` and `assert_close`: their keywords, and what was found, in words."""

import inspect
import math
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opcase.api.agreement import margins
from opcase.arrays.adapters import own_random_state
from opcase.errors import UsageError, suggestion
from opcase.findings import Finding, as_assertion
from opcase.judge.diagnosis import NEVER_WRITTEN
from opcase.native import float_state
from opcase.ops.accuracy import ACCURACY_FIELDS
from opcase.ops.keywords import KernelKeywords
from opcase.pairs.arguments import read_arguments
from opcase.pairs.comparison import Comparison, Failed, Request
from opcase.pairs.finished import Finished
from opcase.pairs.other_calls import failure_at_other_sizes
from opcase.pairs.pair import Pair

_OWN_KEYWORDS = ("kwargs", "outputs", "grad", "random", "thorough", "save")
_KEYWORDS = (*_OWN_KEYWORDS, *(each.name for each in fields(KernelKeywords)))
# A check changes what the whole process shares, such as PyTorch's default dtype, and puts it back.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Agreement:
    """What a check that passed has measured."""

    # The worst error as a share of what is allowed, from 0 to 1.
    margin: float
    # The checks that could not be made, each with the reason.
    not_run: tuple[str, ...] = ()


class _Outcome(NamedTuple):
    """All that outlasts a check. It has no tensor, which an error's traceback would keep."""

    finding: Finding | None
    message: str
    margin: float
    doubts: Iterable[str]
    not_run: Mapping[str, str]


def assert_agrees(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    outputs: Sequence[str | int] = (),
    grad: bool | Sequence[str | int] = False,
    random: bool = False,
    thorough: bool = False,
    save: str | os.PathLike[str] | None = None,
    **declared: Any,
) -> Agreement:
    """Raise AssertionError unless `candidate(*inputs)` is right, by `reference` run in float64.

    Both are functions or `torch.nn.Module`s, and the inputs are NumPy's, PyTorch's or JAX's, in any
    containers. All that the reference returns, changes in place or assigns is compared. The inputs,
    the modules and the random state are left as they were. The error has `cause` and `margin`.
    Misuse, or a fault in the reference, raises UsageError.

    Args:
        kwargs: keywords for both callables. Tensors among them are inputs like the others.
        outputs: the candidate's arguments that it only writes, which the reference does not get.
            They are poisoned, and hold the results that the candidate does not return.
        grad: check the gradients too, for a random incoming one, "dy": every gradient that the
            candidate gives or owes, or those of the inputs in this list.
        random: the outputs are random, and are judged by their distribution.
        thorough: add other sizes, hard values and layouts, threads, and every configuration.
        save: a .prototxt file to which a failing call is written, with a plugin beside it.
        declared: `opcase.kernel`'s keywords, such as `clobbers=["dy"]` or `strides=False`. Inputs
            go by either callable's names for them, or by position.
    """
    __tracebackhide__ = True
    _check_keywords("assert_agrees", declared, _KEYWORDS)
    if save is not None and Path(save).suffix != ".prototxt":
        raise UsageError(f"save takes the name of a .prototxt file, not {os.fspath(save)}")
    with _ONE_AT_A_TIME, own_random_state(), float_state.default_modes():
        arguments, in_place = read_arguments(candidate, reference, inputs, kwargs, outputs)
        if in_place:
            declared["clobbers"] = [*in_place, *declared.get("clobbers", ())]
        request = Request(grad, random, thorough, declared)
        outcome = _compared(Pair(candidate, reference, arguments), in_place, request, save)
    return _conclude(outcome)


def _compared(
    pair: Pair, in_place: Sequence[str], request: Request, save: str | os.PathLike[str] | None
) -> _Outcome:
    """`in_place` are the outputs that the reference takes as well."""
    for label in (x for x in in_place if pair.changed.intersection(pair.example.named(x, []))):
        raise UsageError(
            f"outputs names {label}, so the reference must return that result and not take it"
        )
    comparison, unsupported = Comparison(pair, request), request.declared.get("unsupported", ())
    failed = comparison.first_failure()
    if failed:
        _check_weights_were_copied(comparison, failed)
    elif request.thorough and not {"sizes", "fresh-data"}.intersection(unsupported):
        failed = failure_at_other_sizes(comparison)
    finding, message = None, ""
    if failed:
        comparison, finding = failed.comparison, failed.finding
        message = "\n".join(_report(comparison, failed, None if save is None else Path(save)))
    return _Outcome(finding, message, comparison.margin, comparison.warnings, comparison.not_run)


def assert_close(
    got: Any,
    reference: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    **declared: Any,
) -> Agreement:
    """Raise AssertionError unless `got` is right, by `reference(*inputs, **kwargs)` in float64.

    `got` is a tensor, or a structure of them like the reference's. No kernel is called, so this
    checks the values of one call alone. The inputs must be as they were before that call. The error
    has `cause` and `margin`. Misuse, or a fault in the reference, raises UsageError.

    Args:
        declared: what a kernel may say of its accuracy, such as `precision="tf32"`.
    """
    __tracebackhide__ = True
    _check_keywords("assert_close", declared, ("kwargs", *ACCURACY_FIELDS))
    if callable(got):
        raise UsageError("assert_close takes a kernel's output; for the kernel, use assert_agrees")
    with _ONE_AT_A_TIME, own_random_state(), float_state.default_modes():
        arguments, _ = read_arguments(None, reference, inputs, kwargs, ())
        outcome = _judged(got, Finished(reference, arguments, declared))
    return _conclude(outcome)


def _judged(got: Any, finished: Finished) -> _Outcome:
    finding, message, pair = finished.finding(got), "", finished.pair
    if finding:
        title, call = _title_or(pair.as_given[1], "the reference"), pair.example.in_words()
        message = f"the output does not agree with {title}{call and f' on {call}'}\n"
        message += finding.describe()
    return _Outcome(finding, message, finished.margin, finished.warnings, {})


def _check_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in given if name not in known):
        raise UsageError(
            f"{function} has no keyword {name}{suggestion(name, known)}\n"
            f"  one that is for your own functions goes in kwargs={{{name!r}: ...}}"
        )


def _conclude(outcome: _Outcome) -> Agreement:
    __tracebackhide__ = True
    finding, message, margin, doubts, not_run = outcome
    for doubt in doubts:
        warnings.warn(f"opcase: {doubt}", stacklevel=3)
    # A failure that is not about an element's error, such as a wrong shape, is out of all bounds.
    if finding and not margin > 1:
        margin = math.inf
    margins.note(margin)
    if finding:
        raise as_assertion(finding, message, margin=margin)
    return Agreement(margin, tuple(f"{check}: {why}" for check, why in not_run.items()))


def _check_weights_were_copied(comparison: Comparison, failed: Failed) -> None:
    """Other values under the same names may be folded, or may just not have been copied."""
    pair = comparison.pair
    ours, theirs = pair.reference_side.holdings, pair.candidate_side.holdings
    if ours is None or theirs is None or failed.finding.cause != "values":
        return
    from opcase.pairs.weights import uncopied

    if not (names := uncopied(ours, theirs, pair.shared)):
        return
    copies = {name: ours.held[name].value.detach().to(theirs.held[name].value) for name in names}
    with theirs.holding(copies):
        again = pair.with_values(pair.example.arguments)
        is_right = not Comparison(again, comparison.request._replace(grad=False)).first_failure()
    if is_right:
        raise UsageError(
            f"the modules' weights do not match: {names[0]} has other values in the candidate; "
            "copy them with candidate.load_state_dict(reference.state_dict())"
        )


def _report(comparison: Comparison, failed: Failed, save: Path | None) -> Iterator[str]:
    pair, op = comparison.pair, failed.problem.call.op
    candidate, reference = map(_title_or, pair.as_given, ("the candidate", "the reference"))
    if candidate == reference:
        reference = "the reference"
    yield f"{candidate} does not agree with {reference} on {pair.example.in_words()}"
    yield failed.finding.describe(first="the example itself")
    if (written := pair.written.get(failed.finding.tensor)) and written.result is not None:
        yield f"{failed.finding.tensor} is the candidate's {written.label}"
    output = pair.outputs.get(failed.finding.tensor)
    if output and output.source and NEVER_WRITTEN in failed.finding.patterns:
        yield (
            f"the reference updates {output.source}; if the candidate need not, "
            f'declare clobbers=["{output.source}"]'
        )
    own, theirs = [n for n in pair.weights.values() if n not in pair.shared], pair.candidate_side
    if own and theirs.holdings and theirs.holdings.has_modules:
        yield f"the candidate has nothing with the values of the reference's {own[0]}"
    if op.gradients_of:
        incoming = " and ".join(op.gradients_of[1].incoming.values())
        yield f"in the backward pass, for a random {incoming}; dNAME is NAME's gradient"
        marked = sorted(pair.example.marked)
        if comparison.request.grad is True and 0 < len(marked) < len(comparison.differentiable()):
            yield f"to check only some gradients, list them, as in grad={marked}"
    if save is None:
        yield 'to shrink this call or sweep it, add save="cases/NAME.prototxt"'
    else:
        from opcase.api.agreement.saving import saved

        yield saved(save, comparison, failed)


def _title_or(function: Any, role: str) -> str:
    return _title_of(function).replace("<lambda>", role)


def _title_of(function: Any) -> str:
    """A method's own name, such as apply or forward, says little without its class."""
    if isinstance(function, partial):
        return _title_of(function.func)
    if inspect.ismethod(function):
        return f"{_title_of(function.__self__)}.{function.__name__}"
    return str(getattr(function, "__name__", type(function).__name__))
