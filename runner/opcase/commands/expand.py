"""A sweep's points as plain files, in MLU-OPS' own fields."""

from collections.abc import Iterator
from pathlib import Path

from opcase.arrays.dtypes import INTEGERS, float_limits, narrowed
from opcase.case.writer import (
    add_criteria,
    add_null_input,
    additions_in,
    node_of,
    restate_verdict,
    text_of,
)
from opcase.generate.problems import expected_refusal
from opcase.judge.checker import Checker
from opcase.ops.accuracy import Criterion
from opcase.records import Test
from opcase.schema import Message
from opcase.session.session import Session

# mluop_gtest has no default. These are its published standard, and its cap for the coarsest types.
_USUAL_THRESHOLD, _COARSE_THRESHOLD = 3e-3, 3e-2


class Inexpressible(Exception):
    """A case needs a field that MLU-OPS' schema lacks."""


def expanded(session: Session, test: Test, *, stored: bool, additions: bool) -> dict[Path, bytes]:
    """One point's case file and its data files, by relative path."""
    plan, files = session.plan(test), dict[Path, bytes]()
    source, refused = plan.draft.node, expected_refusal(plan)
    problem, settings = session.problem(test), session.configured.settings(test, plan)

    def side_file(tensor: str, content: bytes) -> str:
        name = f"{test.case}_{tensor}_{len(files)}.bin"
        files[Path(test.suite, name)] = content
        return name

    outputs = dict(problem.stored)
    if stored and not refused:
        computed = problem.oracle.expected.items()
        outputs = {name: narrowed(x, plan.outputs[name].dtype) for name, x in computed} | outputs
    node = node_of(plan, problem.inputs, outputs, side_file=side_file, every_param=True)
    if not node.input:
        add_null_input(node)
    restate_verdict(plan, node)
    if not refused:
        add_criteria(node, _criteria(Checker(problem, session.rules(settings))))
    node.setting.extend(_bearing_on_verdicts(source))
    if (needed := additions_in(node)) and not additions:
        raise Inexpressible(f"MLU-OPS' schema cannot express {', '.join(needed)}")
    comment = f"Expanded from {Path(test.file).name}."
    return files | {Path(test.suite, f"{test.case}.prototxt"): text_of(node, [comment])}


def _bearing_on_verdicts(source: Message) -> Iterator[Message]:
    """The settings that are more than tags, or than thresholds which the criteria now carry."""
    for setting in source.setting:
        stated = {field.name for field, _ in setting.ListFields()} - {"tags", "where"}
        if stated - {"evaluation_criterion", "evaluation_threshold"} and stated != {"backend"}:
            yield setting


def _criteria(checker: Checker) -> dict[str, list[Criterion]]:
    """The case's own, or else the usual ones."""
    stated = {name: list(checker.criteria(name)) for name in checker.problem.criteria}
    names = next(([c.name for c in each] for each in stated.values() if each), ["DIFF1", "DIFF2"])

    def usual(dtype: str) -> list[Criterion]:
        limit = 0.0
        if dtype not in INTEGERS:
            limit = _COARSE_THRESHOLD if float_limits(dtype)[0] > 2.0**-11 else _USUAL_THRESHOLD
        return [Criterion(name, limit, limit) for name in names]

    outputs = checker.problem.call.outputs
    return {name: criteria or usual(outputs[name].dtype) for name, criteria in stated.items()}
