"""Cases as Python objects, for notebooks and for a user's own pytest functions."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opcase.call import float_state
from opcase.call.conventions import frame_of
from opcase.config import config_file, read_config
from opcase.engine.caller import frame_for
from opcase.engine.checker import Checker
from opcase.engine.drift import check_drift
from opcase.engine.problem import Problem
from opcase.engine.rules import Rules, owed_refusal
from opcase.errors import CaseError, NotSupported, Skip
from opcase.findings import Failure
from opcase.harness.collect import Collector
from opcase.harness.plugins import check_backend, usable_kernel
from opcase.harness.session import Session
from opcase.harness.tasks import run_test
from opcase.ops.dtypes import Array, name_of
from opcase.ops.reference import name_outputs
from opcase.ops.spec import Spec, TensorSpec, blocked, storage_length, unblocked, view_of
from opcase.records import Test
from opcase.report.text import failure_text
from opcase.workflows.discovery import bundled_cases, case_files


@dataclass(frozen=True)
class Verdict:
    """True if the test passed."""

    # "passed", "failed" or "skipped".
    status: str
    # The kind of failure in a word, such as "values" or "memory".
    cause: str
    message: str
    warnings: tuple[str, ...]
    # For each output, its margin and the case's criteria.
    scores: Mapping[str, Mapping[str, Any]]
    # For each output of 16 bits or fewer, the tightest level of rounding that it meets.
    rounding: Mapping[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.status == "passed"


class Case:
    """One point of a case file, from `opcase.load`. Using a malformed one raises CaseError."""

    def __init__(self, session: Session, test: Test) -> None:
        self._session, self._test = session, test
        self.name = f"{test.suite}.{test.case}"
        self.op = test.suite
        self.file = Path(test.file)

    def __repr__(self) -> str:
        return f"<Case {self.name}>"

    @contextmanager
    def _as_in_a_test(self) -> Iterator[None]:
        """In the default floating-point state, and with the exceptions that callers know."""
        try:
            with float_state.default_modes():
                yield
        except CaseError as error:
            raise CaseError(self._session.cases.located(self._test, error)) from None
        except Skip as skip:
            raise NotSupported(str(skip)) from None

    @property
    def spec(self) -> Spec:
        with self._as_in_a_test():
            return dict(self._session.plan(self._test).spec)

    @property
    def params(self) -> dict[str, Any]:
        with self._as_in_a_test():
            return dict(self._session.plan(self._test).params)

    @property
    def expects_refusal(self) -> bool:
        with self._as_in_a_test():
            plan = self._session.plan(self._test)
        return bool(plan.draft.node.HasField("expect_error") or plan.fault)

    def inputs(self) -> dict[str, Array | None]:
        """Fresh arrays as a kernel gets them, in the signature's order; None for absent ones."""
        with self._as_in_a_test():
            problem = self._session.problem(self._test)
        arrays: dict[str, Array | None] = dict.fromkeys(problem.call.op.inputs)
        for name, tensor in problem.call.inputs.items():
            values = problem.inputs[name]
            view = arrays[name] = view_of(tensor, np.zeros(storage_length(tensor), values.dtype))
            view[...] = blocked(tensor, values)
        return arrays

    def expected(self) -> dict[str, Array]:
        """The stored outputs, or else the reference's in float64, with the dims the case lists."""
        with self._as_in_a_test():
            problem = self._valid_problem()
            computed = problem.oracle.expected
        return {name: np.array(problem.stored.get(name, x)) for name, x in computed.items()}

    def call(self, backend: str = "numpy") -> dict[str, Array]:
        """A kernel's outputs, unjudged. Raises its refusal, or AssertionError if it misbehaves.

        Raises NotSupported for a case that the kernel's declaration rules out.
        """
        check_backend(backend)
        with self._as_in_a_test():
            problem, rules = self._session.problem(self._test), self._rules()
            kernel = usable_kernel(problem.call.op, backend, self._session.options)
            if not self.expects_refusal:
                owed_refusal(problem.call, kernel, rules)
            try:
                frame = frame_for(kernel, problem.call, rules)
                frame.load(problem.inputs)
                return frame.run()
            except Failure as error:
                raise AssertionError(str(error)) from None

    def check(self, outputs: Any) -> None:
        """Raise AssertionError unless these outputs, as a kernel would return them, are right."""
        __tracebackhide__ = True
        with self._as_in_a_test():
            problem = self._valid_problem()
            call, named = problem.call, outputs
            if not isinstance(outputs, Mapping):
                named = name_outputs(call.op, call.spec, outputs)
            arrays = {
                name: _as_output(name, t, named.get(name)) for name, t in call.outputs.items()
            }
            checker = Checker(problem, self._rules(), warn=warnings.warn)
            try:
                checker.judge(arrays, scores={})
                check_drift(checker, arrays, call_again=None)
            except Failure as error:
                raise AssertionError(f"{error}\ncase: {self.file}") from None

    def run(self, backend: str = "numpy") -> Verdict:
        """The whole test, in this process."""
        check_backend(backend)
        result = run_test(self._session, self._test._replace(backend=backend, task="run"))
        return Verdict(
            result.status,
            result.cause,
            failure_text(result),
            tuple(result.warnings),
            result.scores,
            result.extras.get("rounding", {}),
        )

    def _rules(self) -> Rules:
        session, test = self._session, self._test
        return session.rules(session.configured.settings(test, session.plan(test)))

    def _valid_problem(self) -> Problem:
        problem = self._session.problem(self._test)
        if problem.call.fault:
            raise problem.invalid(problem.call.fault)
        return problem


def _as_output(name: str, tensor: TensorSpec, given: Any) -> Array:
    __tracebackhide__ = True
    if given is None:
        raise AssertionError(f"the output {name} is missing")
    array = frame_of(given).to_host(given)
    if array.shape == tensor.storage_shape:
        array = unblocked(tensor, array)
    if (name_of(array.dtype), array.shape) != (tensor.dtype, tensor.shape):
        wanted = f"{tensor.dtype}{list(tensor.shape)}"
        raise AssertionError(f"{name} is {array.dtype}{list(array.shape)}, but must be {wanted}")
    return np.array(array, order="C")


def load(*paths: str | os.PathLike[str]) -> list[Case]:
    """Every point of the cases in these files and folders; with none, of the bundled cases.

    [tool.opcase] applies, plugins included.
    """
    session = Session(read_config(config_file(map(Path, paths))).options)
    files = case_files([os.fspath(path) for path in paths or [bundled_cases()]])
    with float_state.default_modes():
        return [Case(session, test) for test in Collector(session).tests(files, "check")]


def parametrize(*paths: str | os.PathLike[str]) -> Any:
    """A pytest mark that runs a test function once for each case, as its argument `case`."""
    import pytest

    return pytest.mark.parametrize("case", load(*paths), ids=lambda case: case.name)
