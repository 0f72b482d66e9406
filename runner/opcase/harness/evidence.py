"""What a failed test leaves behind: its tensors as files, and its case in its result."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from opcase.case.axes import slug
from opcase.engine.subject import Subject
from opcase.engine.trial import Trial
from opcase.errors import CaseError, Failure, UsageError
from opcase.files import replacing
from opcase.harness.session import Session
from opcase.ops.dtypes import Array, bits, widened
from opcase.ops.reference import Tensors
from opcase.records import Result, Test

_MOST_CASE_CHARACTERS = 4000


def attach_case(session: Session, test: Test, result: Result) -> None:
    with suppress(CaseError):
        text = session.cases.source(test.file, test.content).text if test.file else None
        if text is not None:
            cut = "\n..." if len(text) > _MOST_CASE_CHARACTERS else ""
            result.extras["case"] = text[:_MOST_CASE_CHARACTERS] + cut
            result.line = result.line or session.cases.line(test, CaseError(""))


@contextmanager
def dumping(trial: Trial, test: Test) -> Iterator[None]:
    options = trial.subject.options
    try:
        yield
    except Failure:
        if options.dump:
            subject, inputs, outputs = trial.latest
            _dump_arrays(subject, inputs, outputs, test, trial.result)
        raise
    finally:
        if options.dump_text:
            with _harmless(trial.result):
                _dump_text(trial)


def dump_case(session: Session, test: Test, result: Result) -> None:
    """The task for a test whose kernel took its process down: all but the outputs."""
    subject = session.subject(test)
    _dump_arrays(subject, subject.inputs, {}, test, result)


@contextmanager
def _harmless(result: Result) -> Iterator[None]:
    """A dump that fails does not change the verdict."""
    try:
        yield
    except (UsageError, CaseError) as error:
        result.warnings.append(f"the tensors were not saved: {error}")


def _dump_arrays(
    subject: Subject, inputs: Tensors, outputs: Tensors, test: Test, result: Result
) -> None:
    folder = Path(subject.options.dump, slug(test.name))
    with _harmless(result):
        roles = {"input": inputs, "output": outputs, "expected": subject.expected()}
        for role, tensors in roles.items():
            for name, values in tensors.items():
                with replacing(folder / f"{role}_{name}.npy") as stream:
                    np.save(stream, _saveable(values))
        result.properties["dump"] = str(folder)


def _saveable(values: Array) -> Array:
    """.npy has no names for bfloat16 and the float8 types, and float32 holds them exactly."""
    return values if values.dtype.isbuiltin == 1 else widened(values, single=True)


def _dump_text(trial: Trial) -> None:
    """The files of MLUOP_GTEST_DUMP_DATA, one number a line."""
    subject, inputs, outputs = trial.subject, trial.subject.inputs, trial.first_outputs
    listed = subject.plan.draft.tensors, subject.plan.draft.outputs
    for stated, tensors, kernel_side in (
        (listed[0], inputs, inputs),
        (listed[1], subject.expected(), outputs),
    ):
        for name, values in tensors.items():
            entry = stated[name].entry if name in stated else None
            label = slug(entry.id) if entry is not None and entry.id else name
            files = {f"baseline_{label}_0": widened(values).reshape(-1).tolist()}
            if name in kernel_side:
                seen = np.ascontiguousarray(kernel_side[name]).reshape(-1)
                files[f"mlu_{label}_0"] = widened(seen).tolist()
                files[f"hex_{label}"] = [word.tobytes()[::-1].hex() for word in bits(seen)]
            for file, lines in files.items():
                with replacing(file) as stream:
                    stream.write("".join(f"{line}\n" for line in lines).encode())
