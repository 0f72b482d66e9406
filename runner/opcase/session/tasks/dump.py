"""What a failed test leaves behind: its tensors as files, and its case in its result."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from opcase.arrays.dtypes import Array, bits, widened
from opcase.case.plan import Plan
from opcase.errors import CaseError, UsageError
from opcase.findings import Stage
from opcase.judge.problem import Problem
from opcase.ops.reference import Tensors
from opcase.options import Options
from opcase.records import Result, Test, as_name
from opcase.session.session import Announce, Session
from opcase.trial.caller import Observer
from opcase.writing import Kind, replacing

_MOST_CASE_CHARACTERS = 4000
_ARRAY = Kind("a saved tensor", rb"\x93NUMPY")
_NUMBERS = Kind("a list of numbers", rb"(\S+\n)*\S*\Z")


def attach_case(session: Session, test: Test, result: Result) -> None:
    with suppress(CaseError):
        text = session.cases.text(test) if test.file else None
        if text is not None:
            cut = "\n..." if len(text) > _MOST_CASE_CHARACTERS else ""
            result.extras["case"] = text[:_MOST_CASE_CHARACTERS] + cut
            result.line = result.line or session.cases.line(test, CaseError(""))


class Witness(Observer):
    """Announces each call of a kernel, and keeps the tensors of the first and the latest."""

    def __init__(self, announce: Announce, xfail: str | None = None, note: str = "") -> None:
        """`xfail` and `note` are for whoever reports a crash."""
        self._announce, self._xfail, self._note = announce, xfail, note
        self.first_outputs: Tensors = {}
        # For each of the two calls: its problem, its inputs and its outputs.
        self._calls: dict[str, tuple[Problem, Tensors, Tensors]] = {}

    def call_starts(self, stage: Stage, problem: Problem, inputs: Tensors) -> None:
        self._is_judged = stage.is_judged
        if self._is_judged:
            self._calls["latest"] = problem, inputs, {}
        self._announce(stage.with_advice(self._note), self._xfail)

    def call_ends(self, outputs: Tensors) -> None:
        self._announce(None)
        if not self._is_judged:
            return
        self._calls["latest"] = *self._calls["latest"][:2], outputs
        self.first_outputs = self._calls.setdefault("first", self._calls["latest"])[2]

    def save_dumps(self, options: Options, test: Test, plan: Plan, result: Result) -> None:
        with _harmless(result):
            if self._calls and options.dump and result.status == "failed":
                _dump_arrays(*self._calls["latest"], Path(options.dump, as_name(test.name)), result)
            if self._calls and options.dump_text:
                _dump_text(plan, *self._calls["first"])


def dump_case(session: Session, test: Test) -> Result:
    """The task for a test whose kernel took its process down: all but the outputs."""
    problem, result = session.problem(test), Result.of(test)
    with _harmless(result):
        folder = Path(session.options.dump, as_name(test.name))
        _dump_arrays(problem, problem.inputs, {}, folder, result)
    return result


@contextmanager
def _harmless(result: Result) -> Iterator[None]:
    """A dump that fails does not change the verdict."""
    try:
        yield
    except (UsageError, CaseError) as error:
        result.warnings.append(f"the tensors were not saved: {error}")


def _dump_arrays(
    problem: Problem, inputs: Tensors, outputs: Tensors, folder: Path, result: Result
) -> None:
    roles = {"input": inputs, "output": outputs, "expected": problem.expected()}
    for role, tensors in roles.items():
        for name, values in tensors.items():
            with replacing(folder / f"{role}_{name}.npy", _ARRAY) as stream:
                np.save(stream, _saveable(values))
    result.properties["dump"] = str(folder)


def _saveable(values: Array) -> Array:
    """.npy has no names for ml_dtypes' types, and float32 or int64 holds them exactly."""
    return values if values.dtype.isbuiltin == 1 else widened(values, single=True)


def _dump_text(plan: Plan, problem: Problem, inputs: Tensors, outputs: Tensors) -> None:
    """The files of MLUOP_GTEST_DUMP_DATA, one number a line."""
    for stated, tensors, kernel_side in (
        (plan.draft.tensors, inputs, inputs),
        (plan.draft.outputs, problem.expected(), outputs),
    ):
        for name, values in tensors.items():
            entry = stated[name].entry if name in stated else None
            label = as_name(entry.id) if entry is not None and entry.id else name
            files = {f"baseline_{label}_0": widened(values).reshape(-1).tolist()}
            if name in kernel_side:
                seen = np.ascontiguousarray(kernel_side[name]).reshape(-1)
                files[f"mlu_{label}_0"] = widened(seen).tolist()
                files[f"hex_{label}"] = [word.tobytes()[::-1].hex() for word in bits(seen)]
            for file, lines in files.items():
                with replacing(file, _NUMBERS) as stream:
                    stream.write("".join(f"{line}\n" for line in lines).encode())
