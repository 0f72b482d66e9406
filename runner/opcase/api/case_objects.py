"""Cases as Python objects, for notebooks and for a user's own pytest functions."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from opcase import schema
from opcase.arrays.adapters import adapter_for, adapter_of
from opcase.arrays.dtypes import PACKED, Array, name_of
from opcase.arrays.frameworks import FRAMEWORKS
from opcase.arrays.packing import PACKED_FORMS, unpacked
from opcase.arrays.spec import (
    Spec,
    blocked,
    element_shape,
    from_storage,
    in_bytes,
    storage_length,
    to_storage,
    view_of,
)
from opcase.call.devices.allocations import FreeingDeviceMemory
from opcase.case.discovery import bundled_cases, case_files
from opcase.case.writer import files_of_case, restate_verdict
from opcase.config import config_file, read_config
from opcase.errors import (
    CaseError,
    DeclarationError,
    InvalidCall,
    NotSupported,
    Skip,
    UsageError,
    suggestion,
)
from opcase.files import check_suffix
from opcase.findings import Failure, as_assertion
from opcase.judge.checker import Checker
from opcase.judge.problem import Problem
from opcase.judge.variations import Variations
from opcase.native import float_state
from opcase.ops.backward import backward_kernel
from opcase.ops.call import Call
from opcase.ops.declare import find_op, make_kernel
from opcase.ops.kernel import Kernel
from opcase.ops.reference import name_outputs
from opcase.ops.registry import registry
from opcase.records import Test, as_name
from opcase.report.text import failure_text
from opcase.session.collect import Collector
from opcase.session.plugins import check_backend, usable_kernel
from opcase.session.session import Session
from opcase.session.tasks.dispatch import run_test
from opcase.trial.caller import frame_for
from opcase.trial.confirm import check_drift
from opcase.trial.rules import Rules, owed_refusal
from opcase.writing import ANYTHING, Kind, check_replaceable, write_all

_SAVED_COMMENT = "Saved by opcase's Case.save."
_SAVED = Kind("a case that Case.save wrote", re.escape(f"# {_SAVED_COMMENT}").encode())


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
    """One call, from `opcase.load` or `make_case`. Using a malformed one raises CaseError."""

    def __init__(self, session: Session, test: Test) -> None:
        self._session, self._test = session, test
        self.name = f"{test.suite}.{test.case}"
        self.op = registry.op_name_of(test.suite)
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

    def inputs(self, framework: str = "numpy") -> dict[str, Any]:
        """Fresh arrays as a kernel gets them, in the signature's order; None for absent ones.

        With "torch" or "jax" they are that library's, on the configured device.
        """
        if not FRAMEWORKS.get(framework, FRAMEWORKS["c"]).package:
            known = [name for name, each in FRAMEWORKS.items() if each.package]
            raise UsageError(f"unknown framework {framework}{suggestion(framework, known)}")
        with self._as_in_a_test():
            problem = self._session.problem(self._test)
        op, arrays = problem.call.op, {}
        for name, tensor in problem.call.inputs.items():
            stored, values = tensor, blocked(tensor, problem.inputs[name])
            if FRAMEWORKS[framework].sees_memory:
                stored, values = in_bytes(tensor), to_storage(tensor, problem.inputs[name])
            view = view_of(stored, np.zeros(storage_length(stored), values.dtype))
            view[...] = values
            arrays[name] = adapter_for(framework).from_host(view, self._session.options.device)
        return dict(zip(op.stated.inputs, op.arguments(arrays), strict=True))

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
                with FreeingDeviceMemory():
                    frame = frame_for(kernel, problem.call, rules)
                    frame.load(problem.inputs)
                    return dict(frame.run())
            except Failure as error:
                raise as_assertion(error.finding, str(error)) from None

    def check(self, outputs: Any) -> None:
        """Raise AssertionError unless these outputs, as a kernel would return them, are right."""
        __tracebackhide__ = True
        with self._as_in_a_test():
            problem = self._valid_problem()
            call, named = problem.call, outputs
            if call.op.random:
                raise UsageError(f"{self.op} is random, so it takes many calls: use case.run")
            if not isinstance(outputs, Mapping):
                named = name_outputs(call.op, call.spec, outputs)
            arrays = {name: _as_output(call, name, named.get(name)) for name in call.outputs}
            checker = Checker(problem, self._rules(), warn=warnings.warn)
            try:
                arrays = dict(checker.settled(arrays))
                checker.judge(arrays, scores={})
                check_drift(checker, arrays, None, Variations(problem))
            except Failure as error:
                raise as_assertion(error.finding, f"{error}\ncase: {self.file}") from None

    def run(self, backend: str | Callable[..., Any] = "numpy", **declared: Any) -> Verdict:
        """The whole test, in this process: of a backend, or of a function.

        A function is called as a kernel is, and `declared` has `opcase.kernel`'s keywords for it.
        """
        guest = None
        if callable(backend):
            guest = self._as_kernel(backend, declared)
            backend = guest.backend
        elif declared:
            raise UsageError(f"the backend {backend} has made its own declarations")
        else:
            check_backend(backend)
        self._session.guest = guest
        try:
            result = run_test(self._session, self._test._replace(backend=backend, task="run"))
        finally:
            self._session.guest = None
        return Verdict(
            result.status,
            result.cause,
            failure_text(result),
            tuple(result.warnings),
            result.scores,
            result.extras.get("rounding", {}),
        )

    def _as_kernel(self, function: Callable[..., Any], declared: dict[str, Any]) -> Kernel:
        """For a derived backward op it may be the forward's kernel, to be differentiated."""
        op, name = find_op(self.op), as_name(getattr(function, "__name__", "function"))
        try:
            return make_kernel(op, name, function, declared)
        except DeclarationError:
            if not op.gradients_of:
                raise
        derived = backward_kernel(make_kernel(op.gradients_of[0], name, function, declared), op)
        if derived is None:
            raise UsageError(f'{name} has no gradients, unless it has framework="torch" or "jax"')
        return derived

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this one point as a case file with its values. Large ones go to files beside it.

        It replaces only a case that was saved in this way, and raises UsageError for another file.
        """
        path = Path(path)
        check_suffix(path)
        with self._as_in_a_test():
            session, test = self._session, self._test
            plan, problem = session.plan(test), session.problem(test)
            stated = schema.node_class()()
            session.configured.settings(test, plan).restate_accuracy(stated)
        restate_verdict(plan, stated)
        criteria = problem.criteria if problem.ignored or any(problem.criteria.values()) else None
        files = files_of_case(
            path,
            plan,
            problem.inputs,
            problem.stored,
            stated=stated,
            criteria=criteria,
            comments=[_SAVED_COMMENT],
        )
        # A binary case has no comments, and nobody writes one by hand.
        is_binary = path.suffix == ".pb" and path.resolve() != self.file.resolve()
        check_replaceable(path, _binary_case_of(plan.op.name) if is_binary else _SAVED)
        write_all(files, ANYTHING)

    def _rules(self) -> Rules:
        session, test = self._session, self._test
        return session.rules(session.configured.settings(test, session.plan(test)))

    def _valid_problem(self) -> Problem:
        problem = self._session.problem(self._test)
        if problem.call.fault:
            raise InvalidCall(self.op, problem.call.fault)
        return problem


def _binary_case_of(op: str) -> Kind:
    start = schema.node_class()(op_name=op).SerializeToString()
    return Kind(f"a binary case of {op}", re.escape(start))


def _as_output(call: Call, name: str, given: Any) -> Array:
    __tracebackhide__ = True
    if given is None:
        raise AssertionError(f"the output {name} is missing")
    array, tensor = adapter_of(given).to_host(given), call.outputs[name]
    if tensor.dtype in PACKED and name_of(array.dtype) in PACKED_FORMS and array.ndim:
        array = unpacked(array, tensor.dtype)
    if name in call.op.open_outputs:
        shape = call.op.outputs[name].with_open_sizes(tensor.shape, array.shape)
        tensor = replace(tensor, shape=shape)
    if (name_of(array.dtype), array.shape) == (tensor.dtype, element_shape(tensor)):
        array = from_storage(tensor, array)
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
