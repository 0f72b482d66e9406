"""Cases as Python objects, for notebooks and for a user's own pytest functions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opcase.call.conventions import host_copy
from opcase.case.settings import Settings
from opcase.config import config_file, read_config
from opcase.engine.checker import Checker
from opcase.engine.subject import Subject, invalid_case
from opcase.engine.trial import Trial
from opcase.errors import CaseError, Failure, NotSupported, Skip
from opcase.harness.collect import Collector
from opcase.harness.plugins import check_backend, usable_kernel
from opcase.harness.session import Session
from opcase.harness.tasks import run_test
from opcase.ops.dtypes import Array, name_of
from opcase.ops.reference import name_outputs
from opcase.ops.spec import Spec, blocked, storage_length, unblocked, view_of
from opcase.records import Result, Test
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

    def _with_place(self, step: Any) -> Any:
        try:
            return step(self._test)
        except CaseError as error:
            raise CaseError(self._session.cases.located(self._test, error)) from None
        except Skip as skip:
            raise NotSupported(str(skip)) from None

    @property
    def _subject(self) -> Subject:
        subject: Subject = self._with_place(self._session.subject)
        return subject

    @property
    def spec(self) -> Spec:
        return dict(self._with_place(self._session.plan).spec)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._with_place(self._session.plan).params)

    @property
    def expects_refusal(self) -> bool:
        plan = self._with_place(self._session.plan)
        return bool(plan.draft.node.HasField("expect_error") or plan.fault)

    def inputs(self) -> dict[str, Array | None]:
        """Fresh arrays as a kernel gets them, in the signature's order; None for absent ones."""
        subject = self._subject
        arrays: dict[str, Array | None] = dict.fromkeys(subject.plan.op.inputs)
        for name, tensor in subject.plan.inputs.items():
            values = subject.inputs[name]
            view = arrays[name] = view_of(tensor, np.zeros(storage_length(tensor), values.dtype))
            view[...] = blocked(tensor, values)
        return arrays

    def expected(self) -> dict[str, Array]:
        """The stored outputs, or else the reference's in float64, with the dims the case lists."""
        subject = self._valid_subject()
        return {n: np.array(subject.stored.get(n, x)) for n, x in subject.oracle.expected.items()}

    def call(self, backend: str = "numpy") -> dict[str, Array]:
        """A kernel's outputs, unjudged. Raises its refusal, or AssertionError if it misbehaves."""
        check_backend(backend)
        subject, options = self._subject, self._session.options
        kernel = self._with_place(lambda test: usable_kernel(subject.plan.op, backend, options))
        frame = Trial(
            subject, kernel, Settings(), Result.of(self._test), self._session.announce
        ).frame()
        frame.load(subject.inputs)
        try:
            outcome = frame.run()
        except Failure as failure:
            raise AssertionError(str(failure)) from None
        if outcome.refusal:
            raise outcome.refusal
        return outcome.outputs

    def check(self, outputs: Any) -> None:
        """Raise AssertionError unless these outputs, as a kernel would return them, are right."""
        __tracebackhide__ = True
        subject = self._valid_subject()
        plan = subject.plan
        named = (
            outputs if isinstance(outputs, Mapping) else name_outputs(plan.op, plan.spec, outputs)
        )
        arrays = {}
        for name, tensor in plan.outputs.items():
            if named.get(name) is None:
                raise AssertionError(f"the output {name} is missing")
            array = host_copy(named[name])
            array = unblocked(tensor, array) if array.shape == tensor.storage_shape else array
            if (name_of(array.dtype), array.shape) != (tensor.dtype, tensor.shape):
                found, wanted = (
                    f"{array.dtype}{list(array.shape)}",
                    f"{tensor.dtype}{list(tensor.shape)}",
                )
                raise AssertionError(f"{name} is {found}, but must be {wanted}")
            arrays[name] = np.array(array, order="C")
        settings = self._session.configured.settings(self._test, plan)
        try:
            Checker(subject, settings, None).judge(arrays, scores={})
        except Failure as failure:
            raise AssertionError(f"{failure}\ncase: {self.file}") from None

    def run(self, backend: str = "numpy") -> Verdict:
        """The whole test, in this process."""
        check_backend(backend)
        result = run_test(self._session, self._test._replace(backend=backend, task="run"))
        return Verdict(
            result.status, result.cause, failure_text(result), tuple(result.warnings), result.scores
        )

    def _valid_subject(self) -> Subject:
        subject = self._subject
        if subject.plan.fault:
            raise invalid_case(subject.plan, subject.plan.fault)
        return subject


def load(*paths: str | os.PathLike[str]) -> list[Case]:
    """Every point of the cases in these files and folders; with none, of the bundled cases.

    [tool.opcase] applies, plugins included.
    """
    session = Session(read_config(config_file(map(Path, paths))).options)
    files = case_files([os.fspath(path) for path in paths or [bundled_cases()]])
    return [Case(session, test) for test in Collector(session).tests(files, "check")]


def parametrize(*paths: str | os.PathLike[str]) -> Any:
    """A pytest mark that runs a test function once for each case, as its argument `case`."""
    import pytest

    return pytest.mark.parametrize("case", load(*paths), ids=lambda case: case.name)
