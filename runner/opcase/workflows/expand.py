"""A sweep's points as plain files, in MLU-OPS' own fields."""

from collections.abc import Iterator
from pathlib import Path

from opcase.case.writer import add_null_input, additions_in, node_of, text_of
from opcase.engine.checker import Checker
from opcase.engine.session import Session
from opcase.engine.subject import expected_refusal
from opcase.ops.dtypes import INTEGERS, PARTS, float_limits, narrowed
from opcase.records import Test
from opcase.schema import Message

# mluop_gtest has no default. These are its published standard, and its cap for the coarsest types.
_USUAL_THRESHOLD, _COARSE_THRESHOLD = 3e-3, 3e-2


class Inexpressible(Exception):
    pass


def expanded(session: Session, test: Test, *, stored: bool, additions: bool) -> dict[Path, bytes]:
    """One point's case file and its data files, by relative path."""
    plan, files = session.plan(test), dict[Path, bytes]()
    source, refused = plan.draft.node, expected_refusal(plan)
    subject, settings = session.subject(test), session.configured.settings(test, plan)

    def side_file(tensor: str, content: bytes) -> str:
        name = f"{test.case}_{tensor}_{len(files)}.bin"
        files[Path(test.suite, name)] = content
        return name

    outputs = dict(subject.stored)
    if stored and not refused:
        computed = subject.oracle.expected.items()
        outputs = {name: narrowed(x, plan.outputs[name].dtype) for name, x in computed} | outputs
    node = node_of(plan, subject.inputs, outputs, side_file=side_file, every_param=True)
    if not node.input:
        add_null_input(node)
    if source.HasField("expect_error"):
        node.expect_error.CopyFrom(source.expect_error)
    elif plan.fault:
        node.expect_error.status = plan.fault.status
    else:
        _add_criteria(node, Checker(subject, settings, None))
    if source.conformance and refused:
        node.conformance = True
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


def _add_criteria(node: Message, checker: Checker) -> None:
    subject = checker.subject
    stated = {name: checker.criteria(name) for name in subject.criteria}
    names = next(([c.name for c in criteria] for criteria in stated.values() if criteria), None)
    node.MergeFrom(type(node)(evaluation_criterion=names or ["DIFF1", "DIFF2"]))
    for entry in node.output:
        dtype = subject.plan.outputs[entry.id].dtype
        is_coarse = dtype not in INTEGERS and float_limits(dtype)[0] > 2.0**-11
        usual = 0.0 if dtype in INTEGERS else _COARSE_THRESHOLD if is_coarse else _USUAL_THRESHOLD
        pairs = [c[1:] for c in stated.get(entry.id, ())] or [(usual, usual)] * len(
            node.evaluation_criterion
        )
        entry.thresholds.evaluation_threshold.extend(real for real, _ in pairs)
        if dtype in PARTS:
            entry.thresholds.evaluation_threshold_imag.extend(imaginary for _, imaginary in pairs)
        if entry.id not in stated:
            entry.threshold_use = 0
